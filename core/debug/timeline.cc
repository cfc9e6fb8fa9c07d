#include <algorithm>
#include <chrono>

#include <lockstep/core/debug/timeline.h>
#include <lockstep/kernels/runtime/capture.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {

using kernels::SpanKind;

namespace {

/// About the depth of a GPU's queue, so that older kernels have finished and need not keep their events.
constexpr size_t kUnresolved = 1024;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

Timeline::Timeline(int64_t max_events) : max_events_(max_events) {
  kernels::refuse_in_capture("Profiler");
  if (max_events < 0) fail("Profiler: max_trace_events cannot be negative, got ", max_events);
  if (kernels::current_tracer != nullptr)
    fail("Profiler: this thread has one running already; stop() that first");
  kernels::current_tracer = this;
}

void Timeline::stop() noexcept {
  if (kernels::current_tracer != this) return;
  while (!open_.empty()) close_innermost();
  kernels::current_tracer = nullptr;
}

OpProfile& Timeline::entry(const std::string& name) {
  const auto [position, is_new] = entries_.try_emplace(name);
  if (is_new) position->second.name = name;
  return position->second;
}

OpProfile& Timeline::row_for(OpProfile& kernel) {
  for (auto span = open_.rbegin(); span != open_.rend(); ++span) {
    if (span->event.kind == SpanKind::Recomputation) return entry(kernel.name + " recomputed");
    if (span->event.kind == SpanKind::Op || span->event.kind == SpanKind::Backward) return *span->row;
  }
  return kernel;
}

Timeline::Mark Timeline::begin_on(Device device) {
  if (!origins_.contains(device.index())) {
    Mark first = kernels::mark(device);
    if (!first) return nullptr;
    first->seconds_since(*first);  // waits, so that the two clocks are read together
    origins_[device.index()] = {std::move(first), now()};
  }
  while (on_device_.size() > kUnresolved && on_device_.front().end->reached()) resolve_oldest();
  return kernels::mark(device);
}

uint64_t Timeline::open(SpanKind kind, const char* name, Device device) {
  // A range may outlive its profiler, so its number must mean nothing to the next.
  thread_local uint64_t spans = 0;
  OpProfile& named = entry(kind == SpanKind::Backward ? std::string(name) + " backward" : name);
  open_.push_back({.number = ++spans,
                   .event = {.named = &named, .kind = kind},
                   .row = kind == SpanKind::Kernel ? &row_for(named) : &named,
                   .device = device,
                   .begin = begin_on(device)});
  kernels::push_range(named.name.c_str());
  open_.back().event.start = now();
  return spans;
}

void Timeline::close(uint64_t span) noexcept {
  if (std::ranges::find(open_, span, &Span::number) == open_.end()) return;
  while (!open_.empty() && open_.back().number >= span) close_innermost();
}

void Timeline::count_fallback(const char* what) {
  ++fallbacks_[what];
  if (!open_.empty()) ++open_.back().row->fallbacks;
}

void Timeline::close_innermost() noexcept {
  const double end = now();
  kernels::pop_range();
  Span span = std::move(open_.back());
  open_.pop_back();
  span.event.seconds = end - span.event.start;
  if (span.event.kind == SpanKind::Kernel) {
    ++span.row->calls;
    span.row->host_seconds += span.event.seconds;
  }
  try {
    keep(span.event);
    if (!span.begin) return;
    span.end = kernels::mark(span.device);
    on_device_.push_back(std::move(span));
  } catch (const std::exception&) {
    ++left_out_;  // the device is broken or memory has run out, which the next op will report
  }
}

void Timeline::keep(const Event& event) {
  if (std::ssize(events_) < max_events_) return events_.push_back(event);
  ++left_out_;
}

void Timeline::resolve_oldest() {
  const Span span = std::move(on_device_.front());
  on_device_.pop_front();
  const Origin& origin = origins_.at(span.device.index());
  Event event = span.event;
  event.track = span.device;
  event.seconds = span.end->seconds_since(*span.begin);
  event.start = origin.time + span.begin->seconds_since(*origin.mark);
  span.row->device_seconds += event.seconds;
  keep(event);
}

const std::vector<Timeline::Event>& Timeline::events() {
  while (!on_device_.empty()) resolve_oldest();
  return events_;
}

std::vector<OpProfile> Timeline::ops() {
  events();
  std::vector<OpProfile> ops;
  for (const auto& [name, op] : entries_) {
    if (op.calls > 0) ops.push_back(op);
  }
  std::ranges::stable_sort(ops, std::greater(),
                           [](const OpProfile& op) { return std::max(op.host_seconds, op.device_seconds); });
  return ops;
}

}  // namespace lockstep::detail
