#pragma once

// Where a profiler attaches. Without one, a span costs a test of a thread-local pointer.

#include <lockstep/kernels/device.h>

namespace lockstep::kernels {

enum class SpanKind {
  Kernel,         ///< one call into a backend, named after its op
  Op,             ///< takes the kernels within it
  Backward,       ///< the same, for the gradient of an op
  Recomputation,  ///< marks the kernels within it
  Range,          ///< only for the trace
};

class Tracer {
 public:
  /// Returns a number above 0. `name` is copied.
  virtual uint64_t open(SpanKind kind, const char* name, Device device) = 0;
  /// Ignores a span that is not open here.
  virtual void close(uint64_t span) noexcept = 0;
  /// From `note_fallback`, inside the span of the kernel that falls back.
  virtual void count_fallback(const char* /*what*/) {}

 protected:
  ~Tracer() = default;
};

inline constinit thread_local Tracer* current_tracer = nullptr;

inline uint64_t open_span(SpanKind kind, const char* name, Device device = {}) {
  if (current_tracer == nullptr) [[likely]]
    return 0;
  return current_tracer->open(kind, name, device);
}

inline void close_span(uint64_t span) {
  if (span != 0 && current_tracer != nullptr) [[unlikely]]
    current_tracer->close(span);
}

class [[nodiscard]] Span {
 public:
  Span(SpanKind kind, const char* name, Device device = {}) : span_(open_span(kind, name, device)) {}
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() { close_span(span_); }

 private:
  uint64_t span_;
};

}  // namespace lockstep::kernels
