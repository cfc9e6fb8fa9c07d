#pragma once

#include <deque>
#include <map>

#include <lockstep/core/profiler.h>
#include <lockstep/kernels/runtime/profiling.h>
#include <lockstep/kernels/runtime/trace.h>

namespace lockstep::detail {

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

}  // namespace lockstep::detail
