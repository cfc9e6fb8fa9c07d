#pragma once

#include <lockstep/core/tensor.h>

namespace lockstep {

/// The matrix product of floating-point tensors. A 1-D argument is a vector, and dimensions before the
/// last two are batches that broadcast.
Tensor matmul(const Tensor& a, const Tensor& b);

/// x[..., in] times the transpose of weight[out, in], plus bias[out].
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

/// Sums products over the labels that the result lacks, as in "bij,bjk->bik". Labels are letters, "..."
/// stands for dimensions that broadcast, and a label twice in one operand takes a diagonal. Without "->", the
/// result has the labels that occur once, in alphabetical order. Operands are contracted from left to right,
/// by `matmul`.
Tensor einsum(const std::string& equation, const std::vector<Tensor>& operands);

}  // namespace lockstep
