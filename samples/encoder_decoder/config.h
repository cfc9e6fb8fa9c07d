// The JSON files of a Hugging Face folder.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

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
  // T5 v1.1 and FLAN have the opposite of these three.
  bool gated_gelu = false;
  bool tie_word_embeddings = true;
  bool scale_decoder_outputs = true;
  /// The text of the file that this was read from, if any. Its other entries are written back.
  std::string source = {};
};

/// A model of a million parameters over ByT5's vocabulary, which trains from scratch on a CPU.
Config small_byte_level_config();

/// Reads a config.json. Any architecture but T5 and T5 v1.1 is refused by name.
Config read_config(const std::filesystem::path& file);
/// The text of a config.json, for f32 weights.
std::string to_json(const Config& config);

/// A token that a file lists as added to the vocabulary. T5's own special tokens are listed so too.
struct AddedToken {
  std::string file;
  std::string text;
  std::optional<int64_t> id = {};
};

struct TokenizerConfig {
  /// ByT5's tokenizer instead of SentencePiece.
  bool byte_level = false;
  /// The number of sentinels.
  int64_t extra_ids = 100;
  /// Decoding drops the space before punctuation.
  bool clean_up_tokenization_spaces = false;
  std::vector<AddedToken> added_tokens = {};
};

/// What a folder's JSON files say about its tokenizer.
TokenizerConfig read_tokenizer_config(const std::filesystem::path& folder);

}  // namespace t5
