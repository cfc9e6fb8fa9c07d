#pragma once

// Losses are computed and returned in fp32 (f64 for f64 inputs). The mean over no items is 0, not NaN.

#include <lockstep/core/tensor.h>

namespace lockstep {

enum class Reduction {
  None,
  Mean,
  Sum,
  BatchMean,  ///< only for `kl_div`: the sum over the first dimension's size
};

struct MseLossOptions {
  Reduction reduction = Reduction::Mean;
};

/// The shapes must be equal: broadcasting [N, 1] against [N] is never what was meant.
Tensor mse_loss(const Tensor& input, const Tensor& target, const MseLossOptions& options = {});

struct L1LossOptions {
  Reduction reduction = Reduction::Mean;
};

struct SmoothL1LossOptions {
  Reduction reduction = Reduction::Mean;
  double beta = 1;
};

struct HuberLossOptions {
  Reduction reduction = Reduction::Mean;
  double delta = 1;
};

// These too need equal shapes.
Tensor l1_loss(const Tensor& input, const Tensor& target, const L1LossOptions& options = {});
Tensor smooth_l1_loss(const Tensor& input, const Tensor& target, const SmoothL1LossOptions& options = {});
Tensor huber_loss(const Tensor& input, const Tensor& target, const HuberLossOptions& options = {});

struct KLDivOptions {
  /// `BatchMean` gives the divergence's definition. The default is PyTorch's.
  Reduction reduction = Reduction::Mean;
  bool log_target = false;
};

/// The input holds log-probabilities, and the target, of the same shape, probabilities. Where the target is
/// 0, so is the loss.
Tensor kl_div(const Tensor& input, const Tensor& target, const KLDivOptions& options = {});

struct NllLossOptions {
  /// Per class.
  Tensor weight = {};
  int64_t ignore_index = -100;
  Reduction reduction = Reduction::Mean;
};

/// `cross_entropy` for an input of log-probabilities, and class indices.
Tensor nll_loss(const Tensor& input, const Tensor& target, const NllLossOptions& options = {});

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
