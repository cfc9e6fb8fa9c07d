#pragma once

// The kernel between attention's two products, on all the scores or on a block of them. Nothing here is
// recorded.

#include <lockstep/core/ops/attention_problem.h>

namespace lockstep::detail {

/// A box within the scores.
struct ScoreBlock {
  Shape start;
  Shape shape;

  /// That part of a tensor which broadcasts to the scores.
  Tensor of(const Tensor& x) const;
};

struct AttentionWeights {
  Tensor weights;
  Tensor dropped;  ///< the same tensor if there is no dropout
};

/// `scores` are q k' for the block, contiguous and in the compute type. The results have their shape.
AttentionWeights attention_softmax(const AttentionProblem& problem, const ScoreBlock& block,
                                   const Tensor& scores, DType dtype);

struct ScoreGradients {
  Tensor scores;   ///< in the weights' dtype
  Tensor addends;  ///< in the compute type, if asked for
};

/// `dropped_gradient` is contiguous and in the compute type.
ScoreGradients attention_softmax_gradient(const AttentionSettings& settings, const AttentionWeights& forward,
                                          const Tensor& dropped_gradient, bool with_addends);

}  // namespace lockstep::detail
