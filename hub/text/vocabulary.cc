#include <lockstep/hub/text/vocabulary.h>

namespace lockstep::detail {

constexpr int64_t kMostTokens = 1 << 22;
// Looking for tokens costs up to this at each byte of a text.
constexpr size_t kLongestToken = 4096;

void Vocabulary::add(const std::string& token, int64_t id) {
  if (id < 0 || id >= kMostTokens)
    fail("the token ", shown(token), " has the id ", id, ", but ids must be below ", kMostTokens);
  if (token.size() > kLongestToken)
    fail("the token ", shown(token), " has more than ", kLongestToken, " bytes");
  if (id >= size()) tokens_.resize(id + 1);
  tokens_[id] = token;
  ids_[token] = static_cast<int32_t>(id);
}

bool Vocabulary::spell_in_bytes(std::string_view text, TokenIds& ids) const {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  const size_t before = ids.size();
  for (const uint8_t byte : text) {
    ids.push_back(find(std::string{'<', '0', 'x', kDigits[byte / 16], kDigits[byte % 16], '>'}));
    if (ids.back() != kNoToken) continue;
    ids.resize(before);
    return false;
  }
  return true;
}

void PrefixTree::add(std::string_view token, int32_t value) {
  int32_t node = 0;
  for (const char byte : token) {
    int32_t& next = node == 0 ? first_[static_cast<uint8_t>(byte)] : edges_[edge(node, byte)];
    if (next == 0) {
      next = static_cast<int32_t>(values_.size());
      values_.push_back(kNoToken);
    }
    node = next;
  }
  values_[node] = value;
}

}  // namespace lockstep::detail
