#pragma once

#include <filesystem>
#include <functional>

#include <lockstep/core/tensor.h>

namespace lockstep::hub {

/// The keys and values of the tokens that a model has seen so far, for generating without gradients.
class DynamicCache {
 public:
  /// Appends [batch, heads, tokens, features] to a layer's, and returns views of all its keys and values.
  /// Room doubles as needed, so a token costs no copy of those before it.
  std::pair<Tensor, Tensor> update(const Tensor& keys, const Tensor& values, int64_t layer);
  /// The tokens that `layer` holds.
  int64_t get_seq_length(int64_t layer = 0) const;

 private:
  struct Layer {
    Tensor keys;
    Tensor values;
    int64_t length = 0;
  };
  std::map<int64_t, Layer> layers_;
};

/// Gives the logits [batch, vocabulary] of the token that follows `ids` [batch, tokens], which follow those
/// in the cache. Shorter prompts are padded in front: `attention_mask` covers the cache and `ids`, and is
/// false for padding. Without padding it is undefined.
using NextLogits =
    std::function<Tensor(const Tensor& ids, const Tensor& attention_mask, DynamicCache& cache)>;

struct GenerationConfig {
  int64_t max_new_tokens = 256;
  /// A row also ends when it has so many tokens with its prompt, as when a model has no more positions.
  std::optional<int64_t> max_length = {};
  /// A row ends with any of these.
  std::vector<int64_t> eos_token_id = {};
  /// Otherwise the likeliest token is taken, and the rest of the options are not used.
  bool do_sample = false;
  double temperature = 1;
  /// Draws only from so many of the likeliest tokens. 0 is no limit.
  int64_t top_k = 0;
  /// And of those only from the fewest that have this much of the probability.
  double top_p = 1;
  /// Unset: it draws from the thread's generator.
  std::optional<uint64_t> seed = {};
};

/// The `eos_token_id` of a folder's generation_config.json, or else of its config.json.
std::vector<int64_t> read_eos_token_id(const std::filesystem::path& folder);

/// The new tokens for each prompt, the end token included. It runs without gradients in the caller's
/// autocast, and waits for the device at each token. Logits that are NaN or +infinity are an error.
std::vector<std::vector<int64_t>> generate(const NextLogits& next_logits,
                                           const std::vector<std::vector<int64_t>>& prompts, Device device,
                                           const GenerationConfig& config = {});

}  // namespace lockstep::hub
