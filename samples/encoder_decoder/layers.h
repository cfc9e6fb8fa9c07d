// The layers of T5. Their names and initial values are those of `transformers`.
#pragma once

#include "config.h"

namespace t5 {

using lockstep::Tensor;
namespace hub = lockstep::hub;
namespace nn = lockstep::nn;

/// The row of the position table for a key that comes `offset` tokens after its query.
int64_t position_bucket(const Config& config, int64_t offset, bool bidirectional);

/// Both are [batch, heads, tokens, d_kv].
using KeyValues = std::pair<Tensor, Tensor>;

/// What every block of a stack sees.
struct Context {
  /// [1, heads, queries, keys].
  Tensor position_bias = {};
  /// [batch, 1, 1, source tokens]: false for padding. Undefined if there is none.
  Tensor source_mask = {};
  /// The encoder's output, in the decoder.
  Tensor encoded = {};
};

class Attention : public nn::Module {
 public:
  Attention(const Config& config, bool has_position_table);

  KeyValues project(const Tensor& x) const;
  Tensor operator()(const Tensor& x, const KeyValues& seen, const Tensor& mask, const Tensor& bias = {},
                    bool is_causal = false) const;

  nn::Linear& q;
  nn::Linear& k;
  nn::Linear& v;
  nn::Linear& o;
  nn::Embedding* relative_attention_bias;  ///< null but in a stack's first self-attention

 private:
  Tensor split_heads(const Tensor& x) const;

  int64_t heads_;
  double dropout_;
};

class FeedForward : public nn::Module {
 public:
  explicit FeedForward(const Config& config);
  Tensor operator()(const Tensor& x) const;

 private:
  nn::Linear& in_;
  nn::Linear* gate_;
  nn::Linear& out_;
  samples::Activation activation_;
  double dropout_;
};

/// A layer on a residual branch, with the norm that comes before it.
template <class Layer>
struct Branch : nn::Module {
  Branch(const Config& config, const std::string& name, Layer inner)
      : layer(child(name, std::move(inner))),
        norm(child("layer_norm", nn::RMSNorm(config.d_model, {.eps = config.layer_norm_epsilon}))) {}

  Layer& layer;
  nn::RMSNorm& norm;
};

class Block : public nn::Module {
 public:
  Block(const Config& config, bool is_decoder, int64_t index);

  /// With a `cache`, `x` is the one token that follows those seen before.
  Tensor operator()(Tensor x, const Context& context, hub::DynamicCache* cache = nullptr) const;
  const nn::Embedding& position_table() const { return *self_.layer.relative_attention_bias; }

 private:
  int64_t index_;
  samples::Group& layers_;
  Branch<Attention>& self_;
  Branch<Attention>* cross_;  ///< null in the encoder
  Branch<FeedForward>& feed_forward_;
  double dropout_;
};

}  // namespace t5
