#pragma once

#include <cstdint>

#include <lockstep/kernels/math/host_device.h>

namespace lockstep::kernels {

/// How a convolution's or a pooling's window slides along one axis.
struct SlidingWindow {
  int64_t input = 0;
  int64_t output = 0;
  int64_t size = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;

  /// The input position under `tap` of the window at `position`, or -1 in the padding.
  LOCKSTEP_HD int64_t source(int64_t position, int64_t tap) const {
    const int64_t at = position * stride - padding + tap * dilation;
    return at >= 0 && at < input ? at : -1;
  }

  /// The window that has input position `at` under `tap`, or -1 if none does.
  LOCKSTEP_HD int64_t reader(int64_t at, int64_t tap) const {
    const int64_t start = at + padding - tap * dilation;
    return start >= 0 && start % stride == 0 && start / stride < output ? start / stride : -1;
  }
};

}  // namespace lockstep::kernels
