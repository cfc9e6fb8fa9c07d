#include "layers.h"

#include <algorithm>
#include <cmath>

namespace t5 {

using namespace lockstep;

namespace {

nn::Linear projection(int64_t in, int64_t out, int64_t inverse_variance) {
  nn::Linear layer(in, out, {.bias = false});
  nn::init::normal_(layer.weight, 0, 1 / std::sqrt(inverse_variance));
  return layer;
}

nn::Linear projection(int64_t in, int64_t out) { return projection(in, out, in); }

nn::Embedding position_table(const Config& config) {
  nn::Embedding table(config.relative_attention_num_buckets, config.num_heads);
  nn::init::normal_(table.weight, 0, 1 / std::sqrt(config.d_model));
  return table;
}

int64_t inner_width(const Config& config) { return config.num_heads * config.d_kv; }

}  // namespace

int64_t position_bucket(const Config& config, int64_t offset, bool bidirectional) {
  const int64_t count = config.relative_attention_num_buckets / (bidirectional ? 2 : 1);
  const int64_t first = bidirectional && offset > 0 ? count : 0;
  const int64_t distance = bidirectional ? std::abs(offset) : std::max<int64_t>(-offset, 0);
  const int64_t exact = count / 2;
  if (distance < exact) return first + distance;
  // In f32, as the models were trained: some distances lie right on a bucket's edge.
  const auto range =
      static_cast<float>(std::log(static_cast<double>(config.relative_attention_max_distance) / exact));
  const float share = std::log(static_cast<float>(distance) / exact) / range;
  return first + std::min(count - 1, exact + static_cast<int64_t>(share * (count - exact)));
}

// T5 does not divide the scores by sqrt(d_kv); its queries start out that much smaller instead.
Attention::Attention(const Config& config, bool has_position_table)
    : q(child("q", projection(config.d_model, inner_width(config), config.d_model * config.d_kv))),
      k(child("k", projection(config.d_model, inner_width(config)))),
      v(child("v", projection(config.d_model, inner_width(config)))),
      o(child("o", projection(inner_width(config), config.d_model))),
      relative_attention_bias(has_position_table ? &child("relative_attention_bias", position_table(config))
                                                 : nullptr),
      heads_(config.num_heads),
      dropout_(config.dropout_rate) {}

Tensor Attention::split_heads(const Tensor& x) const {
  return x.view({x.size(0), x.size(1), heads_, x.size(2) / heads_}).transpose(1, 2);
}

KeyValues Attention::project(const Tensor& x) const { return {split_heads(k(x)), split_heads(v(x))}; }

Tensor Attention::operator()(const Tensor& x, const KeyValues& seen, const Tensor& mask, const Tensor& bias,
                             bool is_causal) const {
  const Tensor mixed = scaled_dot_product_attention(split_heads(q(x)), seen.first, seen.second,
                                                    {.attn_mask = mask,
                                                     .dropout_p = is_training() ? dropout_ : 0,
                                                     .is_causal = is_causal,
                                                     .scale = 1.0,
                                                     .bias = bias});
  return o(mixed.transpose(1, 2).flatten(2));
}

FeedForward::FeedForward(const Config& config)
    : in_(child(config.gated ? "wi_0" : "wi", projection(config.d_model, config.d_ff))),
      gate_(config.gated ? &child("wi_1", projection(config.d_model, config.d_ff)) : nullptr),
      out_(child("wo", projection(config.d_ff, config.d_model))),
      activation_(config.activation),
      dropout_(config.dropout_rate) {}

Tensor FeedForward::operator()(const Tensor& x) const {
  Tensor hidden = activate(activation_, in_(x));
  if (gate_ != nullptr) hidden = hidden * (*gate_)(x);
  return out_(dropout(hidden, dropout_, is_training()));
}

Block::Block(const Config& config, bool is_decoder, int64_t index)
    : index_(index),
      layers_(child("layer", samples::Group())),
      self_(layers_.child("0", Branch(config, "SelfAttention", Attention(config, index == 0)))),
      cross_(is_decoder ? &layers_.child("1", Branch(config, "EncDecAttention", Attention(config, false)))
                        : nullptr),
      feed_forward_(
          layers_.child(is_decoder ? "2" : "1", Branch(config, "DenseReluDense", FeedForward(config)))),
      dropout_(config.dropout_rate) {}

Tensor Block::operator()(Tensor x, const Context& context, hub::DynamicCache* cache) const {
  const auto add = [&](const Tensor& branch) { x = x + dropout(branch, dropout_, is_training()); };
  // The cache has two layers for each block: for its own tokens, and for the source's.
  const auto with_past = [&](const KeyValues& fresh, int layer) {
    return cache != nullptr ? cache->update(fresh.first, fresh.second, 2 * index_ + layer) : fresh;
  };
  const bool has_past = cache != nullptr && cache->get_seq_length(2 * index_) > 0;

  const Tensor normed = self_.norm(x);
  const KeyValues own = with_past(self_.layer.project(normed), 0);
  if (cross_ == nullptr) {
    add(self_.layer(normed, own, context.source_mask, context.position_bias));
  } else {
    // A target's padding comes last, so causality hides it too.
    add(self_.layer(normed, own, {}, context.position_bias, /*is_causal=*/!has_past));
    const Tensor unseen = has_past ? context.encoded.slice(1, 0, 0) : context.encoded;
    const KeyValues source = with_past(cross_->layer.project(unseen), 1);
    add(cross_->layer(cross_->norm(x), source, context.source_mask));
  }
  add(feed_forward_.layer(feed_forward_.norm(x)));
  return x;
}

}  // namespace t5
