#include <algorithm>
#include <iomanip>
#include <set>

#include <unistd.h>

#include <lockstep/core/debug/timeline.h>
#include <lockstep/core/io/atomic_file.h>
#include <lockstep/core/profiler.h>
#include <lockstep/kernels/runtime/fail.h>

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
