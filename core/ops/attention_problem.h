#pragma once

// Attention runs in one of three ways, which agree up to rounding and drop the same weights:
//
//   attention_fused.h    one kernel that stores no scores: on the CPU, and through cuDNN
//   attention_blocks.h   products and a softmax kernel on blocks of queries, wherever that does not run
//   attention_plain.h    recorded ops on all the scores, for a higher derivative or to return the weights
//
// This is what all three take.

#include <array>

#include <lockstep/core/tensor.h>

namespace lockstep::detail {

struct AttentionSettings {
  const char* op;  ///< a string literal
  double scale = 1;
  bool causal = false;
  int64_t diagonal = 0;  ///< if `causal`, query i sees the keys up to i + diagonal
  double dropout_p = 0;
};

/// Checked arguments, all with the four dimensions [batch, heads, rows, columns].
struct AttentionProblem : AttentionSettings {
  Tensor q = {};
  /// Their number of heads divides that of q.
  Tensor k = {};
  Tensor v = {};
  /// Optional, and they broadcast to the scores: the bias, and a floating-point or a bool mask.
  std::array<Tensor, 2> addends = {};
  Tensor allowed = {};
  Tensor draw = {};  ///< for dropout; see `take_draw`

  Shape scores_shape() const { return {q.size(0), q.size(1), q.size(2), k.size(2)}; }
  Shape out_shape() const { return {q.size(0), q.size(1), q.size(2), v.size(3)}; }
};

/// As a request, which gradients are wanted; as a result, those. An addend's may be broadcast further than
/// it.
template <class T>
struct ForAttentionInputs {
  T q = {};
  T k = {};
  T v = {};
  std::array<T, 2> addends = {};
};
using AttentionNeeds = ForAttentionInputs<bool>;
using AttentionGradients = ForAttentionInputs<Tensor>;

}  // namespace lockstep::detail
