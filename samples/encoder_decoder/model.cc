#include "model.h"

#include <cmath>

namespace t5 {

using namespace lockstep;

Stack::Stack(const Config& config, bool is_decoder)
    : embed_tokens(child("embed_tokens", nn::Embedding(1, 1))),
      config_(config),
      is_decoder_(is_decoder),
      blocks_(child("block", nn::ModuleList<Block>())),
      final_norm_(
          child("final_layer_norm", nn::RMSNorm(config.d_model, {.eps = config.layer_norm_epsilon}))) {
  for (int64_t i = 0; i < (is_decoder ? config.num_decoder_layers : config.num_layers); ++i)
    blocks_.append(Block(config, is_decoder, i));
}

// The queries are the last of the keys' positions.
Tensor Stack::position_bias(int64_t queries, int64_t keys, Device device) const {
  std::vector<int64_t> by_offset;
  for (int64_t offset = 1 - keys; offset < queries; ++offset)
    by_offset.push_back(position_bucket(config_, offset, !is_decoder_));
  const TensorOptions there = {.device = device};
  const Tensor offsets = arange(0, keys, 1, there) + arange(queries - 1, -1, -1, there).unsqueeze(1);
  const Tensor bias_by_offset = blocks_[0].position_table()(tensor(by_offset, there));
  return embedding(offsets, bias_by_offset).permute({2, 0, 1}).contiguous().unsqueeze(0);
}

Tensor Stack::operator()(const Tensor& ids, Context context, hub::DynamicCache* cache) const {
  const int64_t past = cache != nullptr ? cache->get_seq_length() : 0;
  if (past > 0 && ids.size(1) != 1) throw Error("decode: a cache that is in use takes one token at a time");
  context.position_bias = position_bias(ids.size(1), past + ids.size(1), ids.device());

  Tensor x = dropout(embed_tokens(ids), config_.dropout_rate, is_training());
  for (const Block& block : blocks_)
    x = checkpoint_activations && cache == nullptr ? checkpoint(block, x, context, nullptr)
                                                   : block(x, context, cache);
  return dropout(final_norm_(x), config_.dropout_rate, is_training());
}

Model::Model(const Config& config)
    : config(config),
      shared(child("shared", nn::Embedding(config.vocab_size, config.d_model))),
      encoder(child("encoder", Stack(config, false))),
      decoder(child("decoder", Stack(config, true))),
      lm_head(child("lm_head", nn::Linear(config.d_model, config.tie_word_embeddings ? 1 : config.vocab_size,
                                          {.bias = false}))) {
  encoder.embed_tokens.weight = shared.weight;
  decoder.embed_tokens.weight = shared.weight;
  if (config.tie_word_embeddings) lm_head.weight = shared.weight;
}

Context Model::encode(const Tensor& source, const Tensor& mask) const {
  Context context = {.source_mask = mask.defined() ? mask.unsqueeze(1).unsqueeze(1) : mask};
  context.encoded = encoder(source, context);
  return context;
}

Tensor Model::decode(const Tensor& ids, const Context& source, hub::DynamicCache* cache) const {
  const Tensor x = decoder(ids, source, cache);
  return lm_head(config.scale_decoder_outputs ? x * (1 / std::sqrt(config.d_model)) : x);
}

Tensor Model::operator()(const Tensor& source, const Tensor& mask, const Tensor& labels) const {
  const Tensor start = full({labels.size(0), 1}, kPad, {.dtype = labels.dtype(), .device = labels.device()});
  const Tensor shifted = cat({start, labels.slice(1, 0, -1)}, 1);
  return decode(where(shifted == kIgnored, kPad, shifted), encode(source, mask));
}

Tensor Model::loss(const Tensor& source, const Tensor& mask, const Tensor& labels) const {
  return cross_entropy((*this)(source, mask, labels).flatten(0, 1), labels.flatten(),
                       {.ignore_index = kIgnored});
}

}  // namespace t5
