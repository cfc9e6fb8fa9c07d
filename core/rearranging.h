#pragma once

#include <lockstep/core/tensor.h>

namespace lockstep {

// Each returns a copy.

enum class PadMode {
  Constant,
  Reflect,    ///< mirrors at the edge, without repeating it
  Replicate,  ///< repeats the edge
};

struct PadOptions {
  PadMode mode = PadMode::Constant;
  double value = 0;  ///< for `Constant`
};

/// `amounts` are pairs of before and after, from the last dimension backwards. A negative one cuts off.
Tensor pad(const Tensor& x, const std::vector<int64_t>& amounts, const PadOptions& options = {});

Tensor flip(const Tensor& x, const Dims& dims);
/// Without `dims`, it rolls the flattened tensor.
Tensor roll(const Tensor& x, const Dims& shifts, const Dims& dims = {});

/// The whole tensor, so many times along each dimension. Further counts add dimensions in front.
Tensor repeat(const Tensor& x, const Shape& repeats);
/// Each entry of `dim`, or each element of the flattened tensor, so many times in a row. A tensor of counts
/// has one for each entry, or one for all. It makes the call wait for the device, and is an error in a
/// `CudaGraph`.
Tensor repeat_interleave(const Tensor& x, const TensorOrScalar& repeats, std::optional<int> dim = {});

}  // namespace lockstep
