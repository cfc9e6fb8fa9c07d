#pragma once

// Attention in recorded ops, on all the scores at once and in fp32 or wider throughout. Any size may be zero.

#include <lockstep/core/ops/attention.h>
#include <lockstep/core/ops/attention_problem.h>

namespace lockstep::detail {

/// Both results are in the inputs' dtype.
Attended attend_plainly(const AttentionProblem& problem);

/// The gradients for `g`, which can be differentiated again.
AttentionGradients plain_attention_gradients(const AttentionProblem& problem, const Tensor& g,
                                             const AttentionNeeds& needs);

}  // namespace lockstep::detail
