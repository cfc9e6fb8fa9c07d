#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::detail {
struct TokenizerStages;
}

namespace lockstep::hub {

struct EncodeOptions {
  /// Those that the tokenizer puts around a text, such as <s> or </s>.
  bool add_special_tokens = true;
  /// Cuts the text's end to leave so many ids, those around it included. Tokenising stops with
  /// the word that reaches the limit, though the rest is still checked and may be normalised.
  std::optional<int64_t> max_length = {};
};

struct DecodeOptions {
  bool skip_special_tokens = false;
};

/// Text to ids and back, with the results of `AutoTokenizer` in `transformers` 5. Copies are cheap, and any
/// number of threads may use one at once.
class Tokenizer {
 public:
  /// For a model that is trained from scratch: each byte is its own id, and <|endoftext|> is 256.
  Tokenizer();
  /// From a folder's tokenizer.json, or else its spiece.model, or vocab.json with merges.txt. A component
  /// that is not supported is an error that names it.
  explicit Tokenizer(const std::filesystem::path& folder);
  /// ByT5's: three special tokens, the 256 bytes, and 125 sentinels.
  static Tokenizer byt5();

  /// The text must be UTF-8. Added and special tokens in it are one id each.
  std::vector<int64_t> encode(std::string_view text, const EncodeOptions& options = {}) const;
  /// Valid UTF-8. Ids beyond the vocabulary, which a model's padded head can give, are left out.
  std::string decode(const std::vector<int64_t>& ids, const DecodeOptions& options = {}) const;
  /// One more than the largest id.
  int64_t size() const;

  /// Writes its files, unchanged if it was read from a folder, into `folder`, which it creates. That includes
  /// the chat template and generation_config.json. A file of another tokenizer there is an error.
  void save_pretrained(const std::filesystem::path& folder) const;

 private:
  explicit Tokenizer(std::shared_ptr<const detail::TokenizerStages> stages) : stages_(std::move(stages)) {}

  std::shared_ptr<const detail::TokenizerStages> stages_;
};

}  // namespace lockstep::hub
