#pragma once

#include "common/layers.h"

namespace t5 {

// The ids that every T5 vocabulary gives them. The decoder starts from the padding token.
constexpr int64_t kPad = 0;
constexpr int64_t kEnd = 1;

/// Names and defaults are those of `transformers`, so `Config{}` is t5-small.
struct Config {
  int64_t vocab_size = 32128;
  int64_t d_model = 512;
  int64_t d_kv = 64;
  int64_t d_ff = 2048;
  int64_t num_layers = 6;
  int64_t num_decoder_layers = 6;
  int64_t num_heads = 8;
  int64_t relative_attention_num_buckets = 32;
  int64_t relative_attention_max_distance = 128;
  double dropout_rate = 0.1;
  double layer_norm_epsilon = 1e-6;
  // T5 v1.1, FLAN and mT5 have a gated GELU, and neither of the last two.
  samples::Activation activation = samples::Activation::Relu;
  bool gated = false;
  bool tie_word_embeddings = true;
  bool scale_decoder_outputs = true;
};

/// A model of a million parameters over ByT5's vocabulary, which trains from scratch on a CPU.
constexpr Config kSmallByteLevel = {.vocab_size = 384,
                                    .d_model = 128,
                                    .d_kv = 32,
                                    .d_ff = 512,
                                    .num_layers = 2,
                                    .num_decoder_layers = 2,
                                    .num_heads = 4};

}  // namespace t5
