#pragma once

#include <lockstep/core/tensor.h>

namespace lockstep::detail {

/// `Tensor::gather`, with errors under the name `op`, which must be a string literal.
Tensor gather(const char* op, const Tensor& x, int dim, const Tensor& index);

/// `index` in i64. Anything but that and i32 is an error.
Tensor as_indices(const char* op, const Tensor& index);

/// The transpose of a gather by an i64 `index` of the source's shape: recorded, and in the compute type.
Tensor scattered_sums(const char* op, const Shape& shape, int dim, const Tensor& index, const Tensor& source);

}  // namespace lockstep::detail
