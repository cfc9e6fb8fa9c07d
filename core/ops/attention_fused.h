#pragma once

// Attention as one kernel. No size may be zero, and nothing here is recorded.

#include <optional>

#include <lockstep/core/ops/attention_problem.h>

namespace lockstep::detail {

struct FusedAttended {
  Tensor out = {};  ///< its heads lie in memory as those of q do, so that merging them copies nothing
  /// For the gradient: the softmax's statistics, and `out` or a wider copy of it.
  Tensor statistics = {};
  Tensor kept_out = {};
};

/// Nothing if the device does not take this problem.
std::optional<FusedAttended> attend_fused(const AttentionProblem& problem, bool for_gradient);

/// Likewise. If q, k and v are parts of one array, so are their gradients.
std::optional<AttentionGradients> fused_attention_gradients(const AttentionProblem& problem,
                                                            const Tensor& statistics, const Tensor& kept_out,
                                                            const Tensor& g, const AttentionNeeds& needs);

}  // namespace lockstep::detail
