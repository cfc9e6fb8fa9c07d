#pragma once

// UTF-8 and Unicode's tables, from utf8proc. Unless a function says otherwise, its text is valid UTF-8.

#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep::detail {

/// Removes the first character of a text that is not empty, and returns it.
int32_t take_character(std::string_view& text);
/// The same for the last.
int32_t take_last_character(std::string_view& text);
/// The bytes of the first character.
inline std::string_view first_character(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  return text.substr(0, lead < 0xC0 ? 1 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4);
}
/// The bytes of the first character as a reader sees it, with its accents and joined emoji.
std::string_view first_grapheme(std::string_view text);
void append_character(std::string& text, int32_t character);

/// For any bytes: where they stop being UTF-8, or `npos`.
size_t find_invalid_utf8(std::string_view bytes);
/// For any bytes: with `replacement` for each byte that is not UTF-8, and for each character that is cut
/// short.
std::string replace_invalid_utf8(std::string_view bytes, std::string_view replacement);

std::string_view without_leading_space(std::string_view text);
std::string_view without_trailing_space(std::string_view text);
/// As for `\w` in a regular expression.
bool is_word_character(int32_t character);

/// NFD, NFC, NFKD or NFKC.
std::string normal_form(std::string_view text, bool compatibility, bool composed);
std::string lower_case(std::string_view text);
std::string without_marks(std::string_view text);

/// With `to` for every `from`, which is not empty.
std::string replaced(std::string_view text, std::string_view from, std::string_view to);

}  // namespace lockstep::detail
