#pragma once

// The differentiable sum. It is here, below the other ops, because the backward pass itself needs it.

#include <lockstep/core/tensor/reduce.h>

namespace lockstep::detail {

/// Undoes broadcasting: sums `x` down to `shape`, in fp32 or wider.
Tensor sum_to(const Tensor& x, const Shape& shape);

/// sum(x) / divisor in `dtype`, recorded.
Tensor scaled_sum(const char* op, const Tensor& x, const Axes& axes, bool keepdim, DType dtype,
                  double divisor);

}  // namespace lockstep::detail
