#pragma once

#include <lockstep/core/tensor.h>

namespace lockstep::detail {

/// Both have the labels' shape, and are fp32 or wider.
struct ItemLosses {
  Tensor losses;
  Tensor label_weights;  ///< each label's class weight, or 0 if it is ignored
};

/// The fused cross-entropy of checked, non-empty logits[N, C, ...] against labels or probabilities. It is
/// differentiable in the logits alone, and saves only its arguments and three numbers per item.
ItemLosses item_cross_entropy(const Tensor& logits, const Tensor& target, const Tensor& weight,
                              int64_t ignore_index, double smoothing);

}  // namespace lockstep::detail
