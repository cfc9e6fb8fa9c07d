#pragma once

// What the backends offer to the profiler.

#include <memory>

#include <lockstep/kernels/device.h>
#include <lockstep/kernels/runtime/config.h>

namespace lockstep::kernels {

/// A point in a GPU's queue of work.
class DeviceMark {
 public:
  virtual ~DeviceMark() = default;
  /// Whether the device has passed it. Never blocks.
  virtual bool reached() const = 0;
  /// Waits until it has. `earlier` is on the same device.
  virtual double seconds_since(const DeviceMark& earlier) const = 0;
};

// Defined in cpu/runtime.cc and cuda/runtime/profiling.cc.

namespace cpu {
void reset_peak_memory();
}

namespace cuda {
void reset_peak_memory(Device device);
/// Marks the end of what this thread has queued on `device`.
std::unique_ptr<DeviceMark> mark(Device device);
/// NVTX ranges, which nest. They need no driver.
void push_range(const char* name);
void pop_range();
}  // namespace cuda

/// Null for a device whose work is done when its call returns, and so is timed by the host's clock.
inline std::unique_ptr<DeviceMark> mark(Device device) {
  if constexpr (kWithCuda) {
    if (device.is_cuda()) return cuda::mark(device);
  }
  return nullptr;
}

/// For a vendor's profiler, if the build has one.
inline void push_range(const char* name) {
  if constexpr (kWithCuda) cuda::push_range(name);
}
inline void pop_range() {
  if constexpr (kWithCuda) cuda::pop_range();
}

}  // namespace lockstep::kernels
