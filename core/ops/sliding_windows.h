#pragma once

// What convolution and pooling share: window arithmetic, and images with or without a batch.

#include <lockstep/core/size2d.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/calls/sliding_window.h>

namespace lockstep::detail {

struct SlidingWindows {
  kernels::SlidingWindow rows;
  kernels::SlidingWindow columns;
};

/// Checks the settings. The input and output sizes are left for the caller.
SlidingWindows make_windows(const char* op, Size2d size, Size2d stride, Size2d padding, Size2d dilation);
/// Sets both sizes for windows that slide over the last two dimensions of `image`.
SlidingWindows slide_over(const char* op, SlidingWindows windows, const Shape& image);

void check_images(const char* op, const Tensor& x);

}  // namespace lockstep::detail
