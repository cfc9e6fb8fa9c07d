#include <lockstep/hub/text/stages.h>
#include <lockstep/hub/text/unicode.h>

namespace lockstep::detail {
namespace {

std::string from_base64(std::string_view text) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t bits = 0;
  int count = 0;
  for (const char digit : text.substr(0, text.find('='))) {
    const size_t value = kDigits.find(digit);
    if (value == kDigits.npos) fail("precompiled_charsmap is not base64");
    bits = bits << 6 | static_cast<uint32_t>(value);
    count += 6;
    if (count >= 8) bytes += static_cast<char>(bits >> (count -= 8));
  }
  return bytes;
}

Normalizer make_single_normalizer(const Json& description) {
  const std::string type = type_of(description);
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD")
    return [type](std::string_view text) { return normal_form(text, type[2] == 'K', type.back() == 'C'); };
  if (type == "Lowercase") return lower_case;
  if (type == "StripAccents") return without_marks;
  if (type == "Strip") {
    return [left = description.at("strip_left").get<bool>(),
            right = description.at("strip_right").get<bool>()](std::string_view text) {
      if (left) text = without_leading_space(text);
      return std::string(right ? without_trailing_space(text) : text);
    };
  }
  if (type == "Prepend") {
    return [start = description.at("prepend").get<std::string>()](std::string_view text) {
      return text.empty() ? std::string() : std::string(start).append(text);
    };
  }
  if (type == "Replace") {
    return [pattern = pattern_of(description), content = description.at("content").get<std::string>()](
               std::string_view text) { return pattern.replace(text, content); };
  }
  if (type == "Precompiled") {
    // One from a spiece.model is binary already.
    const Json& table = member(description, "precompiled_charsmap");
    if (table.is_binary())
      return make_charsmap_normalizer({table.get_binary().begin(), table.get_binary().end()});
    return make_charsmap_normalizer(
        from_base64(member_or<std::string>(description, "precompiled_charsmap", "")));
  }
  refuse_stage("normalizer", description);
}

}  // namespace

Normalizer make_normalizer(const Json& description) {
  if (description.is_null()) return [](std::string_view text) { return std::string(text); };
  if (type_of(description) != "Sequence") return make_single_normalizer(description);
  return [stages = stages_of(description, "normalizers", make_normalizer)](std::string_view text) {
    std::string result(text);
    for (const Normalizer& stage : stages) {
      result = stage(result);
      // Each stage could multiply the size. NFKC alone takes a character to 11 times its bytes.
      if (result.size() > 64 * text.size() + 4096)
        fail("the tokenizer's normalizer makes a text over 64 times as long");
    }
    return result;
  };
}

}  // namespace lockstep::detail
