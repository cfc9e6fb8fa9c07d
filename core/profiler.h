#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <lockstep/kernels/device.h>

namespace lockstep {

namespace detail {
class Timeline;
}

struct ProfilerOptions {
  /// The trace keeps this many events, the earliest. The table counts all.
  int64_t max_trace_events = 1'000'000;
};

/// The kernels that ran for one op.
struct OpProfile {
  std::string name = {};  ///< such as "linear", "linear backward" or "linear recomputed"
  int64_t calls = 0;      ///< into a backend
  double host_seconds = 0;
  double device_seconds = 0;  ///< on GPUs
  int64_t fallbacks = 0;      ///< times that cuBLASLt or cuDNN declined, and a slower path ran
};

/// Times this thread's ops until `stop()` or the end of the scope, and marks them with NVTX ranges in a CUDA
/// build. A thread has one at a time. Reading the results waits for the GPU.
class [[nodiscard]] Profiler {
 public:
  [[nodiscard]] explicit Profiler(const ProfilerOptions& options = {});
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  void stop();

  /// The slowest first.
  std::vector<OpProfile> ops() const;
  /// The same as text, one line per op, and then one for each kind of fallback.
  std::string table() const;
  /// Writes JSON for Perfetto or chrome://tracing.
  void save_trace(const std::filesystem::path& path) const;

 private:
  std::unique_ptr<detail::Timeline> timeline_;
};

/// Names the rest of the scope in the trace and for NVTX. Without a `Profiler` it does nothing.
class [[nodiscard]] ProfilerRange {
 public:
  [[nodiscard]] explicit ProfilerRange(const std::string& name);
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange();

 private:
  uint64_t span_;
};

}  // namespace lockstep
