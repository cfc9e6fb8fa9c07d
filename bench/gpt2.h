#pragma once

// GPT-2 without dropout, as a user would write it. pytorch_gpt2.py is its twin.

#include <lockstep/lockstep.h>

namespace bench::gpt2 {

using namespace lockstep;

/// The defaults are those of the model with 124M parameters.
struct Config {
  int64_t vocabulary = 50257;
  int64_t context = 1024;
  int64_t layers = 12;
  int64_t heads = 12;
  int64_t width = 768;
};

struct Block : nn::Module {
  explicit Block(const Config& config) : width(config.width), heads(config.heads) {}

  Tensor attend(const Tensor& x) {
    const std::vector<Tensor> parts = qkv(x).chunk(3, -1);
    const auto by_head = [&](const Tensor& part) {
      return part.view({x.size(0), x.size(1), heads, -1}).transpose(1, 2);
    };
    const Tensor y = scaled_dot_product_attention(by_head(parts[0]), by_head(parts[1]), by_head(parts[2]),
                                                  {.is_causal = true});
    return out(y.transpose(1, 2).reshape(x.shape()));
  }

  Tensor operator()(Tensor x) {
    x = x + attend(norm1(x));
    return x + down(gelu(up(norm2(x)), {.approximate = GeluApproximation::Tanh}));
  }

  int64_t width;
  int64_t heads;
  nn::LayerNorm& norm1 = child("norm1", nn::LayerNorm(width));
  nn::Linear& qkv = child("qkv", nn::Linear(width, 3 * width));
  nn::Linear& out = child("out", nn::Linear(width, width));
  nn::LayerNorm& norm2 = child("norm2", nn::LayerNorm(width));
  nn::Linear& up = child("up", nn::Linear(width, 4 * width));
  nn::Linear& down = child("down", nn::Linear(4 * width, width));
};

inline nn::ModuleList<Block> make_blocks(const Config& config) {
  nn::ModuleList<Block> blocks;
  for (int64_t i = 0; i < config.layers; ++i) blocks.append(Block(config));
  return blocks;
}

struct Model : nn::Module {
  explicit Model(const Config& settings) : config(settings) {}

  /// `ids` and `targets` are [batch, length]. The head is tied to the tokens' embedding.
  Tensor loss(const Tensor& ids, const Tensor& targets) {
    Tensor x = tokens(ids) + positions(arange(0, ids.size(1), 1, {.device = ids.device()}));
    for (Block& block : blocks) x = block(x);
    return cross_entropy(linear(norm(x), tokens.weight).flatten(0, 1), targets.flatten());
  }

  /// The same with the fused layers. Each branch is added by the norm that follows it.
  Tensor fused_loss(const Tensor& ids, const Tensor& targets) {
    Tensor x = tokens(ids);
    const auto add_and_normalize = [&](const Tensor& branch, const nn::LayerNorm& layer) {
      const auto [output, sum] = add_layer_norm(x, branch, config.width, layer.weight, layer.bias);
      x = sum;
      return output;
    };
    Tensor branch = positions(arange(0, ids.size(1), 1, {.device = ids.device()})).expand(x.shape());
    for (Block& block : blocks) {
      branch = block.attend(add_and_normalize(branch, block.norm1));
      branch = block.down(linear_gelu(add_and_normalize(branch, block.norm2), block.up.weight, block.up.bias,
                                      {.approximate = GeluApproximation::Tanh}));
    }
    return linear_cross_entropy(add_and_normalize(branch, norm), tokens.weight, targets);
  }

  Config config;
  nn::Embedding& tokens = child("tokens", nn::Embedding(config.vocabulary, config.width));
  nn::Embedding& positions = child("positions", nn::Embedding(config.context, config.width));
  nn::ModuleList<Block>& blocks = child("blocks", make_blocks(config));
  nn::LayerNorm& norm = child("norm", nn::LayerNorm(config.width));
};

}  // namespace bench::gpt2
