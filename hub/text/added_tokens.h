#pragma once

#include <map>

#include <lockstep/hub/text/stages.h>

namespace lockstep::detail {

/// The tokens that are found in a text as they stand, before the model sees the rest.
class AddedTokens {
 public:
  /// `description` is a text, which makes a special token, or an object with the "content" and its flags.
  /// Without an `id` it gets that of the same token in the `vocabulary`, or else the next free one. Of a
  /// token that is added twice, the first description counts.
  void add(const Json& description, const Json& id, const Vocabulary& vocabulary,
           const Normalizer& normalizer);

  /// For one that has been added, and has a role such as padding.
  void make_special(const std::string& content) {
    if (find(content) != kNoToken) tokens_.at(find(content)).special = true;
  }

  /// Cuts out the tokens that are looked for in the text as given, or else those that are looked for after
  /// the normalizer. Their ids go to `ids`, and the text between them to `take`. Returns false if `take` did.
  bool split(std::string_view text, bool is_normalized, bool is_first, TokenIds& ids,
             const TakeWord& take) const;

  struct Token {
    std::string text;  ///< as it is looked for, and decoded
    bool special;
    bool single_word;  ///< not within a longer word
    bool lstrip;       ///< it swallows the white space before it
    bool rstrip;
  };

  /// Null if no added token has that id.
  const Token* find(int64_t id) const { return tokens_.contains(id) ? &tokens_.at(id) : nullptr; }
  int32_t find(const std::string& content) const { return contents_.find(content); }
  int64_t size() const { return contents_.size(); }

 private:
  Vocabulary contents_;
  std::map<int64_t, Token> tokens_;
  std::array<PrefixTree, 2> trees_;  ///< by `is_normalized`
};

}  // namespace lockstep::detail
