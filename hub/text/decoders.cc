#include <algorithm>
#include <charconv>
#include <map>

#include <lockstep/hub/text/stages.h>
#include <lockstep/hub/text/unicode.h>

namespace lockstep::detail {
namespace {

using Tokens = std::vector<std::string>;

constexpr std::string_view kReplacementCharacter = "\ufffd";

void fuse_tokens(Tokens& tokens) {
  std::string text;
  for (const std::string& token : tokens) text += token;
  tokens = {text};
}

/// The bytes that a byte-level token stands for. An added token may have other characters, and is then its
/// own text.
std::string bytes_of(const std::string& token) {
  static const auto bytes = [] {
    std::map<std::string_view, char> all;
    for (int byte = 0; byte < 256; ++byte) all[byte_characters()[byte]] = static_cast<char>(byte);
    return all;
  }();
  std::string result;
  for (std::string_view rest = token; !rest.empty(); rest.remove_prefix(first_character(rest).size())) {
    const auto found = bytes.find(first_character(rest));
    if (found == bytes.end()) return token;
    result += found->second;
  }
  return result;
}

void decode_byte_level(Tokens& tokens) {
  for (std::string& token : tokens) token = bytes_of(token);
  fuse_tokens(tokens);
  tokens[0] = replace_invalid_utf8(tokens[0], kReplacementCharacter);
}

/// A run of tokens like <0xC3> becomes its text, or if that is not UTF-8, one replacement character for each.
void decode_byte_fallback(Tokens& tokens) {
  Tokens result;
  std::string run;
  const auto finish_run = [&] {
    const bool is_text = !run.empty() && find_invalid_utf8(run) == run.npos;
    result.insert(result.end(), is_text ? 1 : run.size(), is_text ? run : std::string(kReplacementCharacter));
    run.clear();
  };
  for (const std::string& token : tokens) {
    uint8_t byte = 0;
    if (token.size() == 6 && token.starts_with("<0x") && token[5] == '>' &&
        std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) {
      run += static_cast<char>(byte);
    } else {
      finish_run();
      result.push_back(token);
    }
  }
  finish_run();
  tokens = std::move(result);
}

Decoder strip_decoder(const Json& description) {
  const std::string content = description.at("content");
  if (content.empty()) fail("the Strip decoder has no content");
  return [content, start = description.at("start").get<int64_t>(),
          stop = description.at("stop").get<int64_t>()](Tokens& tokens) {
    for (std::string& token : tokens) {
      std::string_view rest = token;
      for (int64_t i = 0; i < start && rest.starts_with(content); ++i) rest.remove_prefix(content.size());
      for (int64_t i = 0; i < stop && rest.ends_with(content); ++i) rest.remove_suffix(content.size());
      token = std::string(rest);
    }
  };
}

}  // namespace

Decoder make_decoder(const Json& description) {
  const std::string type = type_of(description);
  if (type.empty()) {
    return [](Tokens& tokens) {
      for (size_t i = 1; i < tokens.size(); ++i) tokens[i - 1] += ' ';
    };
  }
  if (type == "ByteLevel") return decode_byte_level;
  if (type == "ByteFallback") return decode_byte_fallback;
  if (type == "Fuse") return fuse_tokens;
  if (type == "Strip") return strip_decoder(description);
  if (type == "Replace") {
    return [pattern = pattern_of(description),
            content = description.at("content").get<std::string>()](Tokens& tokens) {
      for (std::string& token : tokens) token = pattern.replace(token, content);
    };
  }
  if (type == "Metaspace") {
    return [mark = Pattern::literal(description.at("replacement")),
            prepends = prepend_scheme_of(description) != "never"](Tokens& tokens) {
      for (size_t i = 0; i < tokens.size(); ++i)
        tokens[i] = mark.replace(tokens[i], i == 0 && prepends ? "" : " ");
    };
  }
  if (type != "Sequence") refuse_stage("decoder", description);
  return [stages = stages_of(description, "decoders", make_decoder)](Tokens& tokens) {
    for (const Decoder& stage : stages) stage(tokens);
  };
}

}  // namespace lockstep::detail
