#pragma once

// A GPU's work, recorded instead of run, so that it can be launched any number of times.

#include <optional>

#include <lockstep/kernels/runtime/config.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// Takes the work that this thread queues from its creation until `end`. What is allocated meanwhile comes
/// from a pool that nothing else uses for as long as the capture lives.
class Capture {
 public:
  virtual ~Capture() = default;

  virtual Device device() const = 0;
  /// Device memory that holds a copy of `source` before the first launch, and lives as long as the capture.
  virtual void* constant(const void* source, size_t bytes) = 0;
  /// Stops recording, even if it throws.
  virtual void end() = 0;
  /// After `end`: queues all that was recorded.
  virtual void launch() = 0;
};

/// The capture that takes this thread's work.
inline constinit thread_local Capture* current_capture = nullptr;

/// For what a replay would silently leave out.
inline void refuse_in_capture(const char* op) {
  if (current_capture == nullptr) return;
  detail::fail(op,
               ": this cannot be captured in a CudaGraph, whose replays run no host code; call it outside ",
               "the captured function");
}

/// For a read from `source`, by default the GPU. The host can always read its own memory.
inline void refuse_read_in_capture(const char* op, std::optional<Device> source = {}) {
  if (current_capture == nullptr || source == Device::cpu()) return;
  detail::fail(op,
               ": the host cannot read from the GPU while a CudaGraph is captured, since nothing has run ",
               "yet; return a tensor from the captured function, and read it afterwards");
}

// Defined in cuda/runtime/capture.cc.
namespace cuda {
std::unique_ptr<Capture> begin_capture(Device device);
}

inline bool can_capture(Device device) { return device.is_cuda(); }

/// For a device that can.
inline std::unique_ptr<Capture> begin_capture(Device device) {
  if constexpr (kWithCuda) return cuda::begin_capture(device);
  return nullptr;
}

}  // namespace lockstep::kernels
