#pragma once

#include "layers.h"

namespace t5 {

/// The label of a position that the loss leaves out.
constexpr int64_t kIgnored = -100;

/// The encoder or the decoder.
class Stack : public nn::Module {
 public:
  Stack(const Config& config, bool is_decoder);

  /// From ids [batch, tokens] to [batch, tokens, d_model]. It sets the context's position bias itself.
  Tensor operator()(const Tensor& ids, Context context, hub::DynamicCache* cache = nullptr) const;

  /// The model ties its weight to the shared table.
  nn::Embedding& embed_tokens;
  /// Keeps only each block's input, and computes the rest again in backward.
  bool checkpoint_activations = false;

 private:
  Tensor position_bias(int64_t queries, int64_t keys, lockstep::Device device) const;

  Config config_;
  bool is_decoder_;
  nn::ModuleList<Block>& blocks_;
  nn::RMSNorm& final_norm_;
};

/// `T5ForConditionalGeneration`. Ids are [batch, tokens]. A mask has the same shape and is false for
/// padding, or is undefined.
class Model : public nn::Module {
 public:
  /// With random weights.
  explicit Model(const Config& config);

  /// What `decode` needs to know of the source.
  Context encode(const Tensor& source, const Tensor& mask = {}) const;
  /// The logits [batch, tokens, vocabulary] of the token after each of `ids`. With a `cache`, `ids` is the
  /// one token that follows those of earlier calls.
  Tensor decode(const Tensor& ids, const Context& source, hub::DynamicCache* cache = nullptr) const;
  /// The logits for each label, given the labels before it.
  Tensor operator()(const Tensor& source, const Tensor& mask, const Tensor& labels) const;
  /// The mean cross-entropy over the labels that are not `kIgnored`.
  Tensor loss(const Tensor& source, const Tensor& mask, const Tensor& labels) const;

  const Config config;
  nn::Embedding& shared;
  Stack& encoder;
  Stack& decoder;
  nn::Linear& lm_head;
};

}  // namespace t5
