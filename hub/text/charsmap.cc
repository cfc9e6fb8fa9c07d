// SentencePiece's table of replacements is the size of a trie as 4 little-endian bytes, that trie as a double
// array of 32-bit units, and the replacements, each ended by a zero. The trie gives a replacement's offset.

#include <cstring>
#include <optional>

#include <lockstep/hub/text/stages.h>
#include <lockstep/hub/text/unicode.h>

namespace lockstep::detail {
namespace {

class Charsmap {
 public:
  explicit Charsmap(std::string_view table) {
    uint32_t size = 0;
    if (table.size() >= sizeof size) std::memcpy(&size, table.data(), sizeof size);
    if (size < sizeof size || size % sizeof size != 0 || size > table.size() - sizeof size) refuse();
    units_.resize(size / sizeof size);
    std::memcpy(units_.data(), table.data() + sizeof size, size);
    replacements_ = table.substr(sizeof size + size);
    if (find_invalid_utf8(replacements_) != table.npos) refuse();
  }

  // Unlike SentencePiece, `tokenizers` replaces all of a short grapheme by the entry for its start. Ids must
  // be those of `transformers`, so this does too.
  std::string operator()(std::string_view text) const {
    std::string result;
    while (!text.empty()) {
      std::string_view grapheme = first_grapheme(text);
      text.remove_prefix(grapheme.size());
      if (const auto whole = grapheme.size() < 6 ? find(grapheme) : std::nullopt) {
        result += *whole;
        continue;
      }
      while (!grapheme.empty()) {
        const std::string_view character = first_character(grapheme);
        result += find(character).value_or(character);
        grapheme.remove_prefix(character.size());
      }
    }
    return result;
  }

 private:
  static constexpr uint32_t kIsValue = 1U << 31;
  static constexpr uint32_t kEndsAKey = 1U << 8;

  [[noreturn]] static void refuse() { fail("the tokenizer's precompiled_charsmap is damaged"); }
  /// XOR with it leads from a unit to its children.
  static uint32_t children(uint32_t unit) { return unit >> 10 << ((unit & 1U << 9) != 0 ? 8 : 0); }
  uint32_t unit(uint32_t place) const { return place < units_.size() ? units_[place] : kIsValue; }

  /// The replacement for the shortest key that `text` starts with.
  std::optional<std::string_view> find(std::string_view text) const {
    uint32_t place = children(unit(0));
    for (const uint8_t byte : text) {
      const uint32_t child = unit(place ^= byte);
      if (byte == 0 || (child & (kIsValue | 0xFF)) != byte) break;
      place ^= children(child);
      if ((child & kEndsAKey) == 0) continue;
      const uint32_t offset = unit(place) & ~kIsValue;
      if (offset >= replacements_.size() || (replacements_[offset] & 0xC0) == 0x80) refuse();
      return replacements_.c_str() + offset;
    }
    return {};
  }

  std::vector<uint32_t> units_;
  std::string replacements_;
};

}  // namespace

Normalizer make_charsmap_normalizer(const std::string& table) {
  return table.empty() ? make_normalizer({}) : Charsmap(table);
}

}  // namespace lockstep::detail
