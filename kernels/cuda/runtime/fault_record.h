#pragma once

#include <optional>

#include <lockstep/kernels/cuda/runtime/stream.h>

namespace lockstep::kernels::cuda {

/// One thread's `Fault` on one device. It stays out of the allocator, where it would pin a segment. When
/// its thread ends it passes to the next one, since freeing it would stall the device.
class FaultRecord {
 public:
  /// This thread's record on the stream's device, which starts out clear.
  static FaultRecord& of_this_thread(const Stream& stream);
  /// Null if this thread has never needed one.
  static FaultRecord* find(Device device);

  /// The address for work on `stream`, which is made to follow the last `clear`.
  Fault* on(const Stream& stream) const;
  void clear(const Stream& stream);

 private:
  void* data_ = nullptr;
  uintptr_t cleared_on_ = 0;
  std::optional<Event> cleared_;
};

}  // namespace lockstep::kernels::cuda
