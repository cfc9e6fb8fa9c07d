#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "config.h"

namespace sentencepiece {
class SentencePieceProcessor;
}

namespace t5 {

using Ids = std::vector<int32_t>;

/// Text to ids and back, with the results of `T5Tokenizer` or `ByT5Tokenizer` in `transformers`.
class Tokenizer {
 public:
  /// ByT5's: three special tokens, the 256 bytes, and 125 sentinels.
  Tokenizer();
  /// The one in a Hugging Face folder.
  explicit Tokenizer(const std::filesystem::path& folder);

  /// The ids of UTF-8 text, and then `kEnd`. In the text, <pad>, </s>, <unk> and <extra_id_N> are one token
  /// each.
  /// It may stop early once there are more than `enough` ids, so a huge text costs no more than its start.
  Ids encode(std::string_view text, int64_t enough = INT64_MAX) const;
  /// Valid UTF-8. Ids beyond the vocabulary, which a model's padded head can give, are left out.
  std::string decode(const Ids& ids, bool keep_special_tokens = false) const;
  int64_t size() const;

  /// Writes the files that describe it, unchanged if it was read from a folder.
  void save(const std::filesystem::path& folder) const;

 private:
  void use_bytes();
  void use_pieces(const std::filesystem::path& file, int64_t extra_ids);
  void add_special(const std::string& text, int64_t id);
  void encode_plain(std::string_view text, int64_t enough, Ids& ids) const;

  std::shared_ptr<const sentencepiece::SentencePieceProcessor> pieces_;  ///< null for bytes
  bool clean_up_spaces_ = false;
  std::map<std::string, int32_t, std::less<>> special_ids_;
  std::map<int32_t, std::string> special_texts_;
  std::map<std::string, std::string> files_;
};

}  // namespace t5
