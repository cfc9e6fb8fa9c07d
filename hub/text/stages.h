#pragma once

// A tokenizer is a pipeline, and tokenizer.json describes each of its stages. Encoding "Hi  <s>you" may go
// so:
//
//   added tokens   "Hi  ", <s>, "you"     are cut out first, so no later stage can split them
//   normalizer     "hi ", <s>, "you"
//   pre-tokenizer  "▁hi", <s>, "▁you"     cuts words, and no token spans two
//   model          [7, 9], <s>, [31]      BPE or Unigram, on each word
//
// Each `make_` function takes a stage's description, and refuses one that it does not know.

#include <functional>

#include <lockstep/hub/text/pattern.h>
#include <lockstep/hub/text/vocabulary.h>

namespace lockstep::detail {

using Normalizer = std::function<std::string(std::string_view text)>;
Normalizer make_normalizer(const Json& description);
/// SentencePiece's compiled table of replacements (charsmap.cc).
Normalizer make_charsmap_normalizer(const std::string& table);

/// Gets a word that is not empty, and whether the whole text starts with it. Returns whether to go on.
using TakeWord = std::function<bool(std::string_view word, bool is_first)>;
/// Returns false if `take` did.
using PreTokenizer = std::function<bool(std::string_view text, bool is_first, const TakeWord& take)>;
PreTokenizer make_pre_tokenizer(const Json& description);

/// Appends a word's ids.
using WordModel = std::function<void(std::string_view word, TokenIds& ids)>;
// Both fill `vocabulary`, which must outlive the result and not change.
WordModel make_bpe(const Json& description, Vocabulary& vocabulary);
WordModel make_unigram(const Json& description, Vocabulary& vocabulary);

/// Rewrites tokens so that, joined, they are the text.
using Decoder = std::function<void(std::vector<std::string>& tokens)>;
Decoder make_decoder(const Json& description);

// What several stages share (descriptions.cc).

/// Such as "ByteLevel". Empty for a stage that is null.
std::string type_of(const Json& description);
[[noreturn]] void refuse_stage(const char* kind, const Json& description);
/// From the member "pattern", which is {"String": ...} or {"Regex": ...}.
Pattern pattern_of(const Json& description);
/// A Metaspace's: "always", "first" or "never".
std::string prepend_scheme_of(const Json& description);
/// The printable character, in UTF-8, that stands for each byte in a byte-level vocabulary.
const std::array<std::string, 256>& byte_characters();

/// The stages of a "Sequence", which lists them under `key`.
template <class Stage>
std::vector<Stage> stages_of(const Json& description, const char* key, Stage (*make)(const Json&)) {
  std::vector<Stage> stages;
  if (description.at(key).size() > 64) fail("a Sequence has more than 64 ", key);
  for (const Json& part : description.at(key)) stages.push_back(make(part));
  return stages;
}

}  // namespace lockstep::detail
