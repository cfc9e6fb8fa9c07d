#include <algorithm>
#include <chrono>
#include <deque>
#include <iomanip>
#include <map>
#include <set>

#include <unistd.h>

#include <lockstep/core/io/atomic_file.h>
#include <lockstep/core/profiler.h>
#include <lockstep/kernels/runtime/capture.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/kernels/runtime/profiling.h>
#include <lockstep/kernels/runtime/trace.h>

namespace lockstep::detail {

using kernels::SpanKind;

namespace {

/// About the depth of a GPU's queue, so that older kernels have finished and need not keep their events.
constexpr size_t kUnresolved = 1024;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

/// What a `Profiler` has seen. It is the thread's tracer from its construction until `stop`.
class Timeline final : public kernels::Tracer {
 public:
  struct Event {
    const OpProfile* named = nullptr;
    kernels::SpanKind kind = kernels::SpanKind::Kernel;
    Device track = {};  ///< the CPU for a span of the host
    double start = 0;   ///< in seconds of the steady clock, which all processes of a machine share
    double seconds = 0;
  };

  explicit Timeline(int64_t max_events);
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  ~Timeline() { stop(); }

  void stop() noexcept;
  uint64_t open(kernels::SpanKind kind, const char* name, Device device) override;
  void close(uint64_t span) noexcept override;
  void count_fallback(const char* what) override;

  // These wait for the GPU.
  std::vector<OpProfile> ops();
  const std::vector<Event>& events();

  /// How many events came after the limit.
  int64_t left_out() const { return left_out_; }
  /// How often each kind of fallback was taken.
  const std::map<std::string, int64_t>& fallbacks() const { return fallbacks_; }

 private:
  using Mark = std::unique_ptr<kernels::DeviceMark>;

  struct Span {
    uint64_t number = 0;
    Event event = {};
    OpProfile* row = nullptr;  ///< where a kernel counts
    Device device = {};
    Mark begin = {};
    Mark end = {};
  };

  /// A GPU's clock, set against the host's.
  struct Origin {
    Mark mark;
    double time = 0;
  };

  OpProfile& entry(const std::string& name);
  OpProfile& row_for(OpProfile& kernel);
  Mark begin_on(Device device);
  void close_innermost() noexcept;
  void keep(const Event& event);
  void resolve_oldest();

  int64_t max_events_;
  int64_t left_out_ = 0;
  std::map<std::string, OpProfile> entries_;  ///< every name; those with calls are the table
  std::map<std::string, int64_t> fallbacks_;
  std::vector<Event> events_;
  std::vector<Span> open_;
  std::deque<Span> on_device_;  ///< closed on the host
  std::map<int, Origin> origins_;
};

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

namespace lockstep {

using detail::Timeline;

namespace {

std::ostringstream text_with_decimals() {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::fixed << std::setprecision(3);
  return text;
}

std::string json_string(const std::string& text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string result = "\"";
  for (const unsigned char c : text) {
    if (c < 0x20 || c == '"' || c == '\\') {
      result += {'\\', 'u', '0', '0', kDigits[c / 16], kDigits[c % 16]};
    } else {
      result += static_cast<char>(c);
    }
  }
  return result + '"';
}

const char* category(kernels::SpanKind kind) {
  using enum kernels::SpanKind;
  return kind == Kernel ? "kernel" : kind == Range ? "range" : "autograd";
}

}  // namespace

Profiler::Profiler(const ProfilerOptions& options)
    : timeline_(std::make_unique<Timeline>(options.max_trace_events)) {}
Profiler::~Profiler() = default;
void Profiler::stop() { timeline_->stop(); }
std::vector<OpProfile> Profiler::ops() const { return timeline_->ops(); }

std::string Profiler::table() const {
  std::vector<OpProfile> rows = ops();
  OpProfile total{.name = "total"};
  size_t width = total.name.size();
  for (const OpProfile& row : rows) {
    total.calls += row.calls;
    total.host_seconds += row.host_seconds;
    total.device_seconds += row.device_seconds;
    total.fallbacks += row.fallbacks;
    width = std::max(width, row.name.size());
  }
  rows.push_back(total);

  std::ostringstream text = text_with_decimals();
  const auto line = [&](const std::string& name, const auto& calls, const auto& host, const auto& device,
                        const auto& fallbacks) {
    text << std::left << std::setw(static_cast<int>(width)) << name << std::right << std::setw(10) << calls
         << std::setw(13) << host;
    if (total.device_seconds > 0) text << std::setw(13) << device;
    if (total.fallbacks > 0) text << std::setw(11) << fallbacks;
    text << '\n';
  };
  line("op", "calls", "host ms", "GPU ms", "fallbacks");
  for (const OpProfile& row : rows)
    line(row.name, row.calls, row.host_seconds * 1e3, row.device_seconds * 1e3, row.fallbacks);
  for (const auto& [what, count] : timeline_->fallbacks()) text << count << " x fallback: " << what << '\n';
  if (timeline_->left_out() > 0)
    text << "The trace lacks " << timeline_->left_out() << " events; raise max_trace_events to keep them.\n";
  return text.str();
}

void Profiler::save_trace(const std::filesystem::path& path) const {
  const std::vector<Timeline::Event>& events = timeline_->events();
  detail::AtomicFile file("save_trace", path);
  std::ostringstream text = text_with_decimals();
  const auto flush = [&] {
    file.write(text.view().data(), text.view().size());
    text.str("");
  };
  const pid_t process = getpid();
  const auto begin_event = [&](const char* phase, const std::string& name, Device track) {
    text << R"({"ph":")" << phase << R"(","name":)" << json_string(name) << R"(,"pid":)" << process
         << R"(,"tid":)" << track.index() + 2;
  };
  const auto name_track = [&](Device track) {
    begin_event("M", "thread_name", track);
    text << R"(,"args":{"name":")" << (track.is_cpu() ? "host" : detail::concat(track)) << "\"}}";
  };

  text << R"({"eventsLeftOut":)" << timeline_->left_out() << ",\"traceEvents\":[\n";
  name_track(Device::cpu());
  std::set<int> named{Device::cpu().index()};
  for (const Timeline::Event& event : events) {
    if (named.insert(event.track.index()).second) {
      text << ",\n";
      name_track(event.track);
    }
    text << ",\n";
    begin_event("X", event.named->name, event.track);
    text << R"(,"cat":")" << category(event.kind) << R"(","ts":)" << event.start * 1e6 << R"(,"dur":)"
         << event.seconds * 1e6 << '}';
    if (text.view().size() >= 1 << 20) flush();
  }
  text << "\n]}\n";
  flush();
  file.commit();
}

ProfilerRange::ProfilerRange(const std::string& name)
    : span_(kernels::open_span(kernels::SpanKind::Range, name.c_str())) {}
ProfilerRange::~ProfilerRange() { kernels::close_span(span_); }

}  // namespace lockstep
