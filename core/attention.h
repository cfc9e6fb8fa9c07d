#pragma once

#include <lockstep/core/tensor.h>

namespace lockstep {

/// The masks and the bias can be combined. Each broadcasts to the scores, which are [..., L, S].
struct AttentionOptions {
  /// Bool, true where a query attends to a key; or floating-point, added to the scores.
  Tensor attn_mask = {};
  /// Of the attention weights. It always applies, so pass 0 in evaluation.
  double dropout_p = 0;
  /// Query i attends to keys 0 to i only. Queries that follow cached keys need `causal_lower_right`.
  bool is_causal = false;
  /// By default 1 / sqrt(E).
  std::optional<double> scale = {};
  /// Added to the scaled scores, and differentiable.
  Tensor bias = {};
  /// The key and value may have fewer heads (their dimension -3) than the query, if their number divides the
  /// query's. Each then serves that many neighbouring heads.
  bool enable_gqa = false;
  /// Causal, with the last query at the last key: query i attends to keys 0 to i + S - L.
  bool causal_lower_right = false;
};

/// softmax(query key^T * scale + bias) value, for query [..., L, E], key [..., S, E] and value [..., S, Ev],
/// whose leading dimensions broadcast. A query with every key masked gives zeros.
/// The products are in the inputs' dtype (or autocast's), and the scores in fp32 or wider. Memory grows with
/// L + S, unless the gradient is taken with `create_graph`. The result is [..., L, Ev] and may not be
/// contiguous: merge its heads with `transpose(1, 2).reshape(...)`.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

struct RotaryEmbeddingOptions {
  /// Pairs neighbouring features, as GPT-J does. Otherwise feature i pairs with i + R, as in Llama.
  bool interleaved = false;
};

/// Rotates R pairs of the features of x[..., E] by the angles whose `cos` and `sin` are given: (a, b) becomes
/// (a cos - b sin, a sin + b cos). These two are [..., R], and their other dimensions broadcast to those of
/// x; for x[N, heads, L, E] they are usually [L, E / 2]. E is even, and the features from 2R on stay as they
/// are. It is computed in fp32 or wider, and the result has the dtype of x.
Tensor rotary_embedding(const Tensor& x, const Tensor& cos, const Tensor& sin,
                        const RotaryEmbeddingOptions& options = {});

}  // namespace lockstep
