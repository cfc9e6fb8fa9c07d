#pragma once

#include <lockstep/nn/linear.h>
#include <lockstep/nn/module.h>

namespace lockstep::nn {

struct MultiheadAttentionOptions {
  /// Of the attention weights, in training.
  double dropout = 0;
  bool bias = true;
  /// Appends a learned key and value to every sequence.
  bool add_bias_kv = false;
  /// Appends a key and a value of zeros.
  bool add_zero_attn = false;
  /// The widths of the keys and of the values; by default `embed_dim`.
  std::optional<int64_t> kdim = {};
  std::optional<int64_t> vdim = {};
  /// Batches are [N, length, width] instead of [length, N, width].
  bool batch_first = false;
};

/// As in PyTorch, a bool mask here is true where attention is NOT allowed, which is the opposite of
/// `scaled_dot_product_attention`. A floating-point mask is added to the scores.
struct MultiheadAttentionCallOptions {
  /// [N, S], or [S] without a batch.
  Tensor key_padding_mask = {};
  bool need_weights = true;
  /// [L, S] or [N * num_heads, L, S].
  Tensor attn_mask = {};
  bool average_attn_weights = true;
  /// Hides the keys after each query, on top of any mask. (In PyTorch it is a hint about `attn_mask`.)
  bool is_causal = false;
};

struct AttentionResult {
  /// In the query's shape.
  Tensor output;
  /// After dropout: [N, L, S], or [N, num_heads, L, S] if not averaged. Undefined unless they are needed.
  Tensor weights;
};

class MultiheadAttention : public detail::HookedLayer {
 public:
  MultiheadAttention(int64_t embed_dim, int64_t num_heads, const MultiheadAttentionOptions& options = {});

  /// L queries attend to S keys and values. All three are batches, or all are [length, width]. A query with
  /// every key masked has weights of 0, where PyTorch may give NaN.
  AttentionResult operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                             const MultiheadAttentionCallOptions& options = {}) const;

  Tensor& in_proj_weight;  ///< [3 * embed_dim, embed_dim]; with another kdim or vdim, the next three instead
  Tensor& q_proj_weight;
  Tensor& k_proj_weight;
  Tensor& v_proj_weight;
  Tensor& in_proj_bias;
  Tensor& bias_k;
  Tensor& bias_v;
  Linear& out_proj;

 private:
  void check(const Tensor& query, const Tensor& key, const Tensor& value,
             const MultiheadAttentionCallOptions& options) const;
  Tensor heads(int which, const Tensor& x) const;

  int64_t embed_dim_;
  int64_t num_heads_;
  MultiheadAttentionOptions options_;
};

}  // namespace lockstep::nn
