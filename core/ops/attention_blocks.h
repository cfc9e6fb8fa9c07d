#pragma once

// Attention on a few hundred queries at a time, for any case on any device. A block has all the keys that its
// queries see, so its softmax is complete, and the gradient computes it again from q and k alone. No size may
// be zero, and nothing here is recorded.

#include <lockstep/core/ops/attention_problem.h>

namespace lockstep::detail {

/// The result is contiguous.
Tensor attend_in_blocks(const AttentionProblem& problem);

AttentionGradients attention_gradients_in_blocks(const AttentionProblem& problem, const Tensor& g,
                                                 const AttentionNeeds& needs);

/// Whether the heads of all samples are evenly spaced. Otherwise both functions have to copy it.
bool has_even_heads(const Tensor& x);

}  // namespace lockstep::detail
