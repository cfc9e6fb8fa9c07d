#include "tokenizer.h"

#include <algorithm>

#include <sentencepiece_processor.h>

#include "files.h"
#include "text.h"

namespace t5 {

namespace fs = std::filesystem;

namespace {

constexpr int32_t kUnknown = 2;
constexpr int32_t kFirstByte = 3;
constexpr int32_t kByteSentinels = 125;
constexpr size_t kLongestSpecial = 20;
constexpr std::string_view kWordStart = "\u2581";

std::string sentinel(int64_t number) { return "<extra_id_" + std::to_string(number) + ">"; }

/// SentencePiece takes hundreds of bytes of memory for each of the text, so it gets 64 KiB at a time. No
/// token spans a space, so a cut there changes nothing. Only a longer word is cut within, between two
/// characters.
std::string_view first_stretch(std::string_view text) {
  constexpr size_t kLongest = 1 << 16;
  if (text.size() <= kLongest) return text;
  size_t end = text.substr(0, kLongest + 1).rfind(' ');
  if (end != text.npos && end > 0) return text.substr(0, end);
  for (end = kLongest; end > kLongest - 3 && (text[end] & 0xC0) == 0x80;) --end;
  return text.substr(0, end);
}

std::string clean_up_spaces(std::string text) {
  for (const std::string_view from : {" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"})
    text = replaced(text, from, from == " ' " ? "'" : from.substr(1));
  return text;
}

}  // namespace

Tokenizer::Tokenizer() {
  use_bytes();
  files_["tokenizer_config.json"] = "{\n  \"tokenizer_class\": \"ByT5Tokenizer\"\n}\n";
}

Tokenizer::Tokenizer(const fs::path& folder) {
  const TokenizerConfig config = read_tokenizer_config(folder);
  clean_up_spaces_ = config.clean_up_tokenization_spaces;
  for (const char* name : {"spiece.model", "tokenizer.json", "tokenizer_config.json",
                           "special_tokens_map.json", "added_tokens.json"}) {
    if (fs::exists(folder / name)) files_[name] = read_file(folder / name, 64);
  }
  if (config.byte_level) {
    use_bytes();
  } else {
    use_pieces(folder / "spiece.model", config.extra_ids);
  }
  // Any other would be cut into pieces, or become <unk>, without a word.
  for (const auto& [file, text, id] : config.added_tokens) {
    const auto known = special_ids_.find(text);
    if (known == special_ids_.end())
      fail(file, " adds the token \"", text.substr(0, 60), "\"; only T5's own special tokens are supported");
    if (id && *id != known->second)
      fail(file, " gives the token \"", text, "\" the id ", *id, ", but T5's own is ", known->second);
  }
}

void Tokenizer::add_special(const std::string& text, int64_t id) {
  special_ids_[text] = static_cast<int32_t>(id);
  special_texts_[static_cast<int32_t>(id)] = text;
}

void Tokenizer::use_bytes() {
  add_special("<pad>", kPad);
  add_special("</s>", kEnd);
  add_special("<unk>", kUnknown);
  for (int32_t n = 0; n < kByteSentinels; ++n) add_special(sentinel(n), kFirstByte + 256 + n);
}

void Tokenizer::use_pieces(const fs::path& file, int64_t extra_ids) {
  const auto bytes = files_.find(file.filename());
  if (bytes == files_.end())
    fail("there is no ", file.string(), "; copy it from the model that this one was trained from");
  auto pieces = std::make_shared<sentencepiece::SentencePieceProcessor>();
  if (!pieces->LoadFromSerializedProto(bytes->second).ok())
    fail(file.string(), " is not a SentencePiece model, or is damaged; download it again");
  if (pieces->pad_id() != kPad || pieces->eos_id() != kEnd || pieces->unk_id() != kUnknown)
    fail(file.string(), " is not a T5 vocabulary, which starts with <pad>, </s> and <unk>");

  add_special("<pad>", kPad);
  add_special("</s>", kEnd);
  add_special("<unk>", kUnknown);
  for (int64_t n = 0; n < extra_ids; ++n)
    add_special(sentinel(n), pieces->GetPieceSize() + extra_ids - 1 - n);
  pieces_ = std::move(pieces);
}

int64_t Tokenizer::size() const {
  return std::max(special_texts_.rbegin()->first + 1, pieces_ ? pieces_->GetPieceSize() : 0);
}

void Tokenizer::encode_plain(std::string_view text, int64_t enough, Ids& ids) const {
  for (bool is_within_word = false; !text.empty() && std::ssize(ids) <= enough;) {
    const std::string_view stretch = first_stretch(text);
    text.remove_prefix(stretch.size());
    if (!pieces_) {
      for (const char byte : stretch) ids.push_back(kFirstByte + static_cast<uint8_t>(byte));
      continue;
    }
    // U+0085 is the one character that ends a word in `transformers` but not in SentencePiece.
    std::vector<int> found;
    const auto status = pieces_->Encode(replaced(stretch, "\u0085", " "), &found);
    if (!status.ok()) fail("SentencePiece could not encode a text: ", status.ToString());
    auto first = found.begin();
    if (is_within_word) {
      // SentencePiece has marked the start of a word, and a run of unknown characters is one token.
      if (first != found.end() && pieces_->IdToPiece(*first) == kWordStart) ++first;
      if (first != found.end() && *first == kUnknown && !ids.empty() && ids.back() == kUnknown) ++first;
    }
    ids.insert(ids.end(), first, found.end());
    is_within_word = !text.starts_with(' ') && !stretch.ends_with(' ');
  }
}

Ids Tokenizer::encode(std::string_view text, int64_t enough) const {
  Ids ids;
  for (size_t at = text.find('<'); at != text.npos && std::ssize(ids) <= enough; at = text.find('<', at)) {
    const std::string_view ahead = text.substr(at, kLongestSpecial);
    const auto special = special_ids_.find(ahead.substr(0, ahead.find('>') + 1));
    if (special == special_ids_.end()) {
      ++at;
      continue;
    }
    // ByT5's first three tokens swallow the space around them.
    const bool strips = !pieces_ && special->second < kFirstByte;
    encode_plain(strips ? stripped(text.substr(0, at), End::Back) : text.substr(0, at), enough, ids);
    ids.push_back(special->second);
    text.remove_prefix(at + special->first.size());
    if (strips) text = stripped(text, End::Front);
    at = 0;
  }
  encode_plain(text, enough, ids);
  // Of the two tokenizers, only ByT5's takes a final </s> in the text as the end.
  if (pieces_ || ids.empty() || ids.back() != kEnd) ids.push_back(kEnd);
  return ids;
}

std::string Tokenizer::decode(const Ids& ids, bool keep_special_tokens) const {
  std::string text;
  bool first = true;
  for (const int32_t id : ids) {
    const auto special = special_texts_.find(id);
    if (id < 0 || id >= size() || (special != special_texts_.end() && !keep_special_tokens)) continue;
    if (special != special_texts_.end()) {
      text += special->second;
    } else if (pieces_) {
      text += replaced(pieces_->IdToPiece(id), kWordStart, first ? "" : " ");
    } else {
      text += static_cast<char>(id - kFirstByte);
    }
    first = false;
  }
  text = drop_invalid_utf8(text);
  return clean_up_spaces_ ? clean_up_spaces(text) : text;
}

void Tokenizer::save(const fs::path& folder) const {
  for (const auto& [name, bytes] : files_) write_file(folder / name, bytes);
}

}  // namespace t5
