#pragma once

#include <lockstep/core/tensor.h>

namespace lockstep::detail {

/// `Tensor::gather`, with errors under the name `op`, which must be a string literal.
Tensor gather(const char* op, const Tensor& x, int dim, const Tensor& index);

}  // namespace lockstep::detail
