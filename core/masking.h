#pragma once

#include <lockstep/core/tensor.h>

namespace lockstep {

/// `x` with `value` wherever the bool `mask` holds. The mask broadcasts to `x`, whose dtype the result keeps.
/// A finite value stays finite: -1e9 becomes -65504 in f16.
Tensor masked_fill(const Tensor& x, const Tensor& mask, const TensorOrScalar& value);

/// The matrices in the last two dimensions, with zeros above their `diagonal`, which is 0 for the main one
/// and counts upwards.
Tensor tril(const Tensor& x, int64_t diagonal = 0);
/// The same with zeros below it.
Tensor triu(const Tensor& x, int64_t diagonal = 0);

}  // namespace lockstep
