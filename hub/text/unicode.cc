#include <algorithm>
#include <array>
#include <vector>

#include <utf8proc.h>

#include <lockstep/hub/text/unicode.h>

namespace lockstep::detail {
namespace {

/// The number of bytes in the first character, or a negative number if that is not UTF-8.
int64_t read_character(std::string_view bytes, int32_t& character) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(bytes.data()), std::ssize(bytes), &character);
}

/// Whether a valid character of more bytes starts with these.
bool is_cut_character(std::string_view start) {
  int32_t character = 0;
  return read_character(std::string(start) + "\x80\x80", character) > std::ssize(start);
}

bool is_white_space(int32_t c) {
  const utf8proc_category_t kind = utf8proc_category(c);
  return (c >= '\t' && c <= '\r') || c == 0x85 ||
         (kind >= UTF8PROC_CATEGORY_ZS && kind <= UTF8PROC_CATEGORY_ZP);
}

bool is_mark(int32_t c) {
  const utf8proc_category_t kind = utf8proc_category(c);
  return kind >= UTF8PROC_CATEGORY_MN && kind <= UTF8PROC_CATEGORY_ME;
}

int combining_class(int32_t c) { return utf8proc_get_property(c)->combining_class; }

}  // namespace

int32_t take_character(std::string_view& text) {
  int32_t character = 0;
  text.remove_prefix(std::max<int64_t>(read_character(text, character), 1));
  return character;
}

int32_t take_last_character(std::string_view& text) {
  size_t start = text.size() - 1;
  while (start > 0 && (text[start] & 0xC0) == 0x80) --start;
  std::string_view last = text.substr(start);
  text = text.substr(0, start);
  return take_character(last);
}

std::string_view first_grapheme(std::string_view text) {
  // Between two ASCII characters there is always a break, but for CRLF.
  if (text.size() > 1 && ((text[0] | text[1]) & 0x80) == 0 && text[0] != '\r') return text.substr(0, 1);
  std::string_view rest = text;
  int32_t state = 0;
  for (int32_t last = take_character(rest); !rest.empty();) {
    std::string_view after = rest;
    const int32_t next = take_character(after);
    if (utf8proc_grapheme_break_stateful(last, next, &state)) break;
    last = next;
    rest = after;
  }
  return text.substr(0, text.size() - rest.size());
}

void append_character(std::string& text, int32_t character) {
  std::array<uint8_t, 4> bytes{};
  text.append(reinterpret_cast<const char*>(bytes.data()), utf8proc_encode_char(character, bytes.data()));
}

size_t find_invalid_utf8(std::string_view bytes) {
  int32_t character = 0;
  for (size_t at = 0; at < bytes.size();) {
    const int64_t size = (bytes[at] & 0x80) == 0 ? 1 : read_character(bytes.substr(at), character);
    if (size < 0) return at;
    at += size;
  }
  return bytes.npos;
}

std::string replace_invalid_utf8(std::string_view bytes, std::string_view replacement) {
  std::string text;
  for (size_t bad = find_invalid_utf8(bytes); bad != bytes.npos; bad = find_invalid_utf8(bytes)) {
    text.append(bytes.substr(0, bad)).append(replacement);
    size_t size = std::min<size_t>(3, bytes.size() - bad);
    while (size > 1 && !is_cut_character(bytes.substr(bad, size))) --size;
    bytes.remove_prefix(bad + size);
  }
  return text.append(bytes);
}

std::string_view without_leading_space(std::string_view text) {
  for (std::string_view rest = text; !rest.empty() && is_white_space(take_character(rest));) text = rest;
  return text;
}

std::string_view without_trailing_space(std::string_view text) {
  for (std::string_view rest = text; !rest.empty() && is_white_space(take_last_character(rest));) text = rest;
  return text;
}

bool is_word_character(int32_t character) {
  const utf8proc_category_t kind = utf8proc_category(character);
  const bool is_joiner = character == 0x200C || character == 0x200D;
  return (kind >= UTF8PROC_CATEGORY_LU && kind <= UTF8PROC_CATEGORY_NL) || kind == UTF8PROC_CATEGORY_PC ||
         is_joiner;
}

// utf8proc has one call for this, but it orders a run of accents in quadratic time.
std::string normal_form(std::string_view text, bool compatibility, bool composed) {
  const auto decomposing =
      static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatibility ? UTF8PROC_COMPAT : 0));
  std::vector<int32_t> characters;
  std::array<int32_t, 32> parts{};  // the longest decomposition has 18
  while (!text.empty()) {
    const int64_t count =
        utf8proc_decompose_char(take_character(text), parts.data(), parts.size(), decomposing, nullptr);
    characters.insert(characters.end(), parts.begin(), parts.begin() + count);
  }
  for (auto run = characters.begin(); run != characters.end();) {
    const auto end =
        std::find_if(run + 1, characters.end(), [](int32_t c) { return combining_class(c) == 0; });
    if (end - run > 1) std::ranges::stable_sort(run, end, {}, combining_class);
    run = end;
  }
  if (composed) {
    const auto composing = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    characters.resize(utf8proc_normalize_utf32(characters.data(), std::ssize(characters), composing));
  }
  std::string result;
  for (const int32_t character : characters) append_character(result, character);
  return result;
}

std::string lower_case(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const int32_t character = take_character(text);
    append_character(result, utf8proc_tolower(character));
    if (character == 0x130) result += "\u0307";  // the capital I keeps its dot
  }
  return result;
}

std::string without_marks(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    if (const int32_t character = take_character(text); !is_mark(character))
      append_character(result, character);
  }
  return result;
}

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = text.find(from); at != text.npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

}  // namespace lockstep::detail
