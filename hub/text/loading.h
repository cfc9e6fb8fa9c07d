#pragma once

#include <lockstep/hub/text/added_tokens.h>

namespace lockstep::detail {

/// The contents of a tokenizer's files, by name.
using TokenizerFiles = std::map<std::string, std::string>;

/// What a `Tokenizer` holds. It stays in place, since the model refers to the vocabulary.
struct TokenizerStages {
  TokenizerFiles files;
  Vocabulary vocabulary;
  AddedTokens added;
  Normalizer normalizer;
  PreTokenizer pre_tokenizer;
  WordModel model;
  Decoder decoder;
  /// The special tokens around a text.
  TokenIds prefix;
  TokenIds suffix;
  /// ByT5's takes a final </s> in the text for the suffix.
  bool ends_once = false;
  /// Decoding drops the space before punctuation.
  bool cleans_up_spaces = false;
};

std::shared_ptr<const TokenizerStages> load_tokenizer(const std::filesystem::path& folder);
void save_tokenizer(const TokenizerFiles& files, const std::filesystem::path& folder);
/// `model_config` is the folder's config.json, and `folder` starts the errors.
std::shared_ptr<const TokenizerStages> make_tokenizer(TokenizerFiles files, const Json& model_config = {},
                                                      const std::filesystem::path& folder = {});

}  // namespace lockstep::detail
