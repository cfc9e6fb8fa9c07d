#pragma once

// PyTorch's initial values for linear and convolution layers.

#include <lockstep/core/tensor.h>

namespace lockstep::detail {

/// Both are uniform within 1 / sqrt(fan-in of the weight).
Tensor default_weight(const char* layer, const Shape& shape);
Tensor default_bias(const Tensor& weight, int64_t size);

}  // namespace lockstep::detail
