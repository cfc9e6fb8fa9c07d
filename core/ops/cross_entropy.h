#pragma once

#include <lockstep/core/tensor.h>
#include <lockstep/kernels/calls/cross_entropy.h>

namespace lockstep::detail {

/// Both have the labels' shape, and are fp32 or wider.
struct ItemLosses {
  Tensor losses;
  Tensor label_weights;  ///< each label's class weight, or 0 if it is ignored
};

struct CrossEntropySettings {
  int64_t ignore_index;
  double smoothing;
};

/// The fused cross-entropy of checked, non-empty logits[N, C, ...] against labels or probabilities. It is
/// differentiable in the logits alone, and saves only its arguments and three numbers per item.
ItemLosses item_cross_entropy(const Tensor& logits, const Tensor& target, const Tensor& weight,
                              const CrossEntropySettings& settings);

/// The same for the logits input[N, in] * weight[C, in]' + bias, of which only some rows exist at a time.
/// With `summed`, `losses` is their sum.
ItemLosses linear_item_cross_entropy(const Tensor& input, const Tensor& linear_weight, const Tensor& bias,
                                     const Tensor& target, const Tensor& weight,
                                     const CrossEntropySettings& settings, bool summed);

// What those two share.

/// The target and the class weights as the kernels take them, with the classes last.
struct CrossEntropyTargets {
  CrossEntropyTargets(const Tensor& given_target, const Tensor& given_weight, DType logits_dtype);

  /// For `logits` with dense rows, of which the first is item `first`. The results are left to the caller.
  kernels::CrossEntropy call(const char* op, const Tensor& logits, const CrossEntropySettings& settings,
                             int64_t first = 0) const;

  Tensor target;
  Tensor weight;
};

/// Uninitialised logits or their gradient, whose rows are padded as the device likes them.
Tensor allocate_padded_logits(const char* op, const Shape& shape, DType dtype, Device device);
Tensor allocate_row_statistics(const char* op, int64_t rows, DType dtype, Device device);

/// The gradient of logits[N, C, ...] for those of the items' losses, in plain ops.
Tensor plain_cross_entropy_gradient(const Tensor& logits, const Tensor& target, const Tensor& weight,
                                    const Tensor& dlosses, const CrossEntropySettings& settings);

}  // namespace lockstep::detail
