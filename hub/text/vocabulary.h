#pragma once

#include <array>
#include <string>
#include <unordered_map>
#include <vector>

#include <lockstep/hub/folder/json_file.h>

namespace lockstep::detail {

using TokenIds = std::vector<int64_t>;

constexpr int32_t kNoToken = -1;

/// Tokens by id, and ids by token.
class Vocabulary {
 public:
  /// Of two equal tokens, `find` gives the later.
  void add(const std::string& token, int64_t id);
  int32_t find(std::string_view token) const {
    const auto found = ids_.find(token);
    return found == ids_.end() ? kNoToken : found->second;
  }
  /// Empty if no token has that id.
  std::string_view token(int64_t id) const {
    return id >= 0 && id < size() ? tokens_[id] : std::string_view();
  }
  int64_t size() const { return std::ssize(tokens_); }

  /// Appends the tokens <0x00> to <0xFF> for the text's bytes, if it has all that are needed.
  bool spell_in_bytes(std::string_view text, TokenIds& ids) const;

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
  };

  std::vector<std::string> tokens_;
  std::unordered_map<std::string, int32_t, Hash, std::equal_to<>> ids_;
};

/// A trie over bytes, which finds the tokens that a text starts with.
class PrefixTree {
 public:
  void add(std::string_view token, int32_t value);

  /// Calls `take(length, value)` for each, shortest first.
  template <class Take>
  void for_each_prefix(std::string_view text, const Take& take) const {
    int32_t node = first_[static_cast<uint8_t>(text[0])];
    for (size_t length = 1; node != 0; ++length) {
      if (values_[node] != kNoToken) take(length, values_[node]);
      const auto next = length < text.size() ? edges_.find(edge(node, text[length])) : edges_.end();
      node = next == edges_.end() ? 0 : next->second;
    }
  }

 private:
  static int64_t edge(int32_t node, char byte) { return int64_t{node} << 8 | static_cast<uint8_t>(byte); }

  std::array<int32_t, 256> first_{};  ///< the root's children. Node 0 stands for none.
  std::unordered_map<int64_t, int32_t> edges_;
  std::vector<int32_t> values_ = {kNoToken};
};

}  // namespace lockstep::detail
