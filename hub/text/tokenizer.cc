#include <algorithm>

#include <lockstep/hub/text/loading.h>
#include <lockstep/hub/text/unicode.h>
#include <lockstep/hub/tokenizer.h>

namespace lockstep::hub {

using namespace detail;

namespace {

// The models count a word's symbols in 32 bits.
constexpr size_t kLongestWord = INT32_MAX;

TokenizerFiles files_for_plain_bytes() {
  Json vocabulary;
  for (int byte = 0; byte < 256; ++byte) vocabulary[byte_characters()[byte]] = byte;
  const Json byte_level = {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", true}};
  const Json end = {{"id", 256},           {"content", "<|endoftext|>"},
                    {"special", true},     {"normalized", false},
                    {"lstrip", false},     {"rstrip", false},
                    {"single_word", false}};
  const Json description = {{"version", "1.0"},
                            {"added_tokens", Json::array({end})},
                            {"pre_tokenizer", byte_level},
                            {"decoder", byte_level},
                            {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", Json::array()}}}};
  return {{"tokenizer.json", description.dump() + '\n'},
          {"tokenizer_config.json", Json{{"tokenizer_class", "GPT2Tokenizer"}}.dump(2) + '\n'}};
}

std::string without_spaces_before_punctuation(std::string text) {
  for (const std::string_view from : {" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"})
    text = replaced(text, from, from == " ' " ? "'" : from.substr(1));
  return text;
}

}  // namespace

Tokenizer::Tokenizer() : stages_(make_tokenizer(files_for_plain_bytes())) {}

Tokenizer::Tokenizer(const std::filesystem::path& folder) : stages_(load_tokenizer(folder)) {}

Tokenizer Tokenizer::byt5() {
  return Tokenizer(
      make_tokenizer({{"tokenizer_config.json", Json{{"tokenizer_class", "ByT5Tokenizer"}}.dump(2) + '\n'}}));
}

std::vector<int64_t> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  if (const size_t bad = find_invalid_utf8(text); bad != text.npos) {
    fail("encode: the text is not UTF-8, from its byte ", bad + 1, " on; convert it, as with ",
         "'iconv -f UTF-16 -t UTF-8' or 'iconv -f WINDOWS-1252 -t UTF-8'");
  }
  const TokenizerStages& stages = *stages_;
  TokenIds ids = options.add_special_tokens ? stages.prefix : TokenIds();
  const TokenIds suffix = options.add_special_tokens ? stages.suffix : TokenIds();
  if (options.max_length && *options.max_length < std::ssize(ids) + std::ssize(suffix))
    fail("encode: a max_length of ", *options.max_length, " leaves no room for the special tokens");
  const int64_t room = options.max_length.value_or(INT64_MAX) - std::ssize(suffix);

  const TakeWord take_word = [&](std::string_view word, bool /*is_first*/) {
    if (word.size() > kLongestWord) fail("encode: a word has 2 GiB or more");
    stages.model(word, ids);
    return std::ssize(ids) <= room;
  };
  const TakeWord take_normalized = [&](std::string_view part, bool is_first) {
    return stages.pre_tokenizer(part, is_first, take_word);
  };
  naming_out_of_memory("encode", [&] {
    stages.added.split(text, /*is_normalized=*/false, /*is_first=*/true, ids,
                       [&](std::string_view part, bool is_first) {
                         return stages.added.split(stages.normalizer(part), /*is_normalized=*/true, is_first,
                                                   ids, take_normalized);
                       });
  });
  if (stages.ends_once && !suffix.empty() && !ids.empty() && ids.back() == suffix.back()) ids.pop_back();
  ids.resize(std::min(std::ssize(ids), room));
  ids.insert(ids.end(), suffix.begin(), suffix.end());
  return ids;
}

std::string Tokenizer::decode(const std::vector<int64_t>& ids, const DecodeOptions& options) const {
  std::vector<std::string> tokens;
  for (const int64_t id : ids) {
    const AddedTokens::Token* added = stages_->added.find(id);
    if (added != nullptr && added->special && options.skip_special_tokens) continue;
    const std::string_view token = added != nullptr ? added->text : stages_->vocabulary.token(id);
    if (!token.empty()) tokens.emplace_back(token);
  }
  stages_->decoder(tokens);
  std::string text;
  for (const std::string& token : tokens) text += token;
  return stages_->cleans_up_spaces ? without_spaces_before_punctuation(text) : text;
}

int64_t Tokenizer::size() const { return std::max(stages_->vocabulary.size(), stages_->added.size()); }

void Tokenizer::save_pretrained(const std::filesystem::path& folder) const {
  save_tokenizer(stages_->files, folder);
}

}  // namespace lockstep::hub
