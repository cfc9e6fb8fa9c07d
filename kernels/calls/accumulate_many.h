#pragma once

#include <span>

#include <lockstep/kernels/calls/update.h>

namespace lockstep::kernels {

/// Runs accumulations into f32 gradients in their order, on a GPU as one launch. None is empty, and two
/// gradients are either the same array or apart.
struct AccumulateMany {
  static constexpr size_t kMaxItems = 48;

  std::span<const Accumulate> items = {};

  /// Whether it pays to hold `item` back for this. On a GPU a small one takes less time than its own launch.
  static bool suits(const Accumulate& item, Device device) {
    return device.is_cuda() && item.incoming_dtype != DType::F64 && item.numel <= 1 << 18;
  }

  void on_cpu() const {
    for (const Accumulate& item : items) item.on_cpu();
  }
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
