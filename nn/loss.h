#pragma once

// Losses are computed and returned in fp32 (f64 for f64 inputs). The mean over no items is 0, not NaN.

#include <lockstep/core/tensor.h>

namespace lockstep {

enum class Reduction { None, Mean, Sum };

struct MseLossOptions {
  Reduction reduction = Reduction::Mean;
};

/// The shapes must be equal: broadcasting [N, 1] against [N] is never what was meant.
Tensor mse_loss(const Tensor& input, const Tensor& target, const MseLossOptions& options = {});

struct CrossEntropyOptions {
  /// Per class.
  Tensor weight = {};
  int64_t ignore_index = -100;
  Reduction reduction = Reduction::Mean;
  double label_smoothing = 0;
};

/// Logits are [C], [N, C] or [N, C, ...]. The target holds class indices in that shape without C, or
/// probabilities in the same shape. Backward keeps the logits themselves and three numbers per item, unless
/// the target or the weight requires a gradient too.
Tensor cross_entropy(const Tensor& logits, const Tensor& target, const CrossEntropyOptions& options = {});

/// `cross_entropy(linear(input, linear_weight, linear_bias), target, options)`, with the classes last: the
/// input is [..., in], and the target [...] or [..., C]. The logits exist only some thousand rows at a time.
/// Unless the reduction is `None`, the call also does the work of the backward, so evaluate under `NoGrad`.
Tensor linear_cross_entropy(const Tensor& input, const Tensor& linear_weight, const Tensor& target,
                            const CrossEntropyOptions& options = {}, const Tensor& linear_bias = {});

struct BceWithLogitsOptions {
  /// Per element; broadcast.
  Tensor weight = {};
  Reduction reduction = Reduction::Mean;
  /// Of the positive term; broadcast.
  Tensor pos_weight = {};
};

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        const BceWithLogitsOptions& options = {});

}  // namespace lockstep
