#pragma once

#include <lockstep/core/tensor.h>

namespace lockstep {

// Integers and bools give i64. They accumulate in f64, and under autocast a 16-bit input gives f32.

Tensor cumsum(const Tensor& x, int dim);
/// Its derivatives are right at zeros too.
Tensor cumprod(const Tensor& x, int dim);

}  // namespace lockstep
