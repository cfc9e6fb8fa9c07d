#include "model.h"

namespace lm {

using namespace lockstep;

constexpr double kInitialStd = 0.02;

nn::Linear make_linear(int64_t in, int64_t out, bool has_bias, DType dtype) {
  nn::Linear layer(in, out, {.bias = has_bias});
  layer.to(dtype);
  nn::init::normal_(layer.weight, 0, kInitialStd);
  return layer;
}

nn::Embedding Model::make_table(int64_t rows) const {
  nn::Embedding table(rows, sizes.width);
  table.to(dtype_);
  nn::init::normal_(table.weight, 0, kInitialStd);
  return table;
}

void Model::add_head(const nn::Embedding& table, bool is_tied) {
  head_ = &child("lm_head", make_linear(sizes.width, is_tied ? 1 : sizes.vocabulary, false, dtype_));
  if (is_tied) head_->weight = table.weight;
}

Tensor split_heads(const Tensor& x, int64_t heads) {
  return x.view({x.size(0), x.size(1), heads, x.size(2) / heads}).transpose(1, 2);
}

Tensor attend(const Tensor& query, Tensor key, Tensor value, const Context& context, int64_t block,
              AttentionOptions options) {
  if (context.cache != nullptr) std::tie(key, value) = context.cache->update(key, value, block);
  options.attn_mask = context.mask;
  options.enable_gqa = true;
  options.causal_lower_right = true;
  return scaled_dot_product_attention(query, key, value, options).transpose(1, 2).flatten(2);
}

Tensor Model::loss(const Tensor& ids, const Tensor& labels) const {
  const Tensor positions = arange(0, ids.size(1), 1, {.device = ids.device()}).unsqueeze(0);
  return linear_cross_entropy(hidden(ids, positions, {}), head_->weight, labels, {.ignore_index = kIgnored});
}

Tensor Model::next_logits(const Tensor& ids, const Tensor& attention_mask, hub::DynamicCache& cache) const {
  const int64_t past = cache.get_seq_length();
  Tensor positions = arange(past, past + ids.size(1), 1, {.device = ids.device()}).unsqueeze(0);
  Context context = {.cache = &cache};
  if (attention_mask.defined()) {
    // Padding has no position, and a row that has filled the context runs on, unread, while others need to.
    positions = clamp(cumsum(attention_mask, 1).slice(1, past) - 1, 0, sizes.context - 1);
    context.mask = attention_mask.unsqueeze(1).unsqueeze(1);
  }
  return (*head_)(hidden(ids, positions, context).select(1, -1));
}

}  // namespace lm
