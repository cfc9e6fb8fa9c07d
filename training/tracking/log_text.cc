#include <algorithm>
#include <cmath>
#include <cstdint>

#include <lockstep/core/tensor/checks.h>
#include <lockstep/training/tracking/log_text.h>

namespace lockstep::detail {
namespace {

std::string hex(uint8_t byte) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  return {kDigits[byte >> 4], kDigits[byte & 15]};
}

/// The length of the character that `bytes` starts with, or 0 if that is none.
size_t character_length(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return 1;
  const size_t length = lead < 0xc0 ? 0 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : lead < 0xf8 ? 4 : 0;
  if (length == 0 || length > bytes.size()) return 0;
  uint32_t code = lead & (0x7fU >> length);
  for (size_t i = 1; i < length; ++i) {
    const auto next = static_cast<uint8_t>(bytes[i]);
    if (next >> 6 != 2) return 0;
    code = code << 6 | (next & 0x3fU);
  }
  const bool overlong = code < (length == 2 ? 0x80U : length == 3 ? 0x800U : 0x10000U);
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  return overlong || surrogate || code > 0x10ffff ? 0 : length;
}

std::string json_value(bool value) { return value ? "true" : "false"; }
std::string json_value(int64_t value) { return std::to_string(value); }

std::string json_value(const std::string& bytes) {
  std::string text = "\"";
  for (const char c : valid_utf8(bytes)) {
    if (c == '\n') {
      text += "\\n";
    } else if (static_cast<uint8_t>(c) < 0x20) {
      text.append("\\u00").append(hex(c));
    } else {
      if (c == '"' || c == '\\') text += '\\';
      text += c;
    }
  }
  return text + '"';
}

std::string json_value(double value) {
  if (std::isnan(value)) return "\"NaN\"";
  if (std::isinf(value)) return value > 0 ? "\"Infinity\"" : "\"-Infinity\"";
  // So that readers which tell integers from floats give a series one type.
  const std::string text = exactly(value);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

}  // namespace

std::string valid_utf8(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const size_t length = character_length(bytes);
    if (length > 0) {
      text += bytes.substr(0, length);
    } else {
      text.append("\\x").append(hex(bytes[0]));
    }
    bytes.remove_prefix(length > 0 ? length : 1);
  }
  return text;
}

int count_columns(std::string_view text) {
  return static_cast<int>(std::ranges::count_if(text, starts_character));
}

std::string json_string(const std::string& bytes) { return json_value(bytes); }

std::string json_object(const training::Config& config) {
  std::string text = "{";
  for (const auto& [name, value] : config) {
    if (text.size() > 1) text += ',';
    text += json_value(name) + ':' + std::visit([](const auto& held) { return json_value(held); }, value);
  }
  return text + '}';
}

}  // namespace lockstep::detail
