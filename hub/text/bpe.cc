// Byte-pair encoding. A word starts as its characters. Of all neighbours that have a merge, those with the
// earliest one are joined, the leftmost first, until none is left. A heap keeps that at n log n for any word.

#include <algorithm>

#include <lockstep/hub/text/stages.h>
#include <lockstep/hub/text/unicode.h>

namespace lockstep::detail {
namespace {

class Bpe {
 public:
  Bpe(const Json& description, Vocabulary& vocabulary)
      : vocabulary_(vocabulary),
        fuses_unknown_(member_or(description, "fuse_unk", false)),
        falls_back_to_bytes_(member_or(description, "byte_fallback", false)),
        prefers_whole_words_(member_or(description, "ignore_merges", false)) {
    for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
      if (const Json& value = member(description, key); !value.is_null() && value != "" && value != 0)
        fail("BPE with the ", key, " ", shown(value), " is not supported");
    }
    for (const auto& [token, id] : description.at("vocab").get_ref<const Json::object_t&>()) {
      if (!id.is_number_integer()) fail("the token ", shown(token), " has the id ", shown(id));
      vocabulary.add(token, id);
    }
    if (const Json& token = member(description, "unk_token"); !token.is_null()) unknown_ = id_of(token);
    int32_t rank = 0;
    for (const Json& merge : description.at("merges")) {
      // Older files have "a b" for ["a", "b"].
      const std::string both = merge.is_string() ? merge.get<std::string>() : "";
      const std::string left =
          merge.is_string() ? both.substr(0, both.find(' ')) : merge.at(0).get<std::string>();
      const std::string right =
          merge.is_string() ? both.substr(both.find(' ') + 1) : merge.at(1).get<std::string>();
      const int64_t pair = pair_of(id_of(left), id_of(right));
      merges_[pair] = {rank++, id_of(left + right)};
    }
  }

  void encode(std::string_view word, TokenIds& ids) const {
    if (const int32_t id = prefers_whole_words_ ? vocabulary_.find(word) : kNoToken; id != kNoToken)
      return ids.push_back(id);
    const size_t first = ids.size();
    for (bool follows_unknown = false; !word.empty();) {
      const std::string_view character = first_character(word);
      word.remove_prefix(character.size());
      const int32_t id = vocabulary_.find(character);
      if (id != kNoToken) ids.push_back(id);
      const bool is_unknown =
          id == kNoToken && !(falls_back_to_bytes_ && vocabulary_.spell_in_bytes(character, ids));
      if (is_unknown && unknown_ != kNoToken && !(fuses_unknown_ && follows_unknown)) ids.push_back(unknown_);
      follows_unknown = is_unknown;
    }
    if (ids.size() - first > 1) merge(ids.data() + first, static_cast<int32_t>(ids.size() - first));
    ids.erase(std::remove(ids.begin() + static_cast<int64_t>(first), ids.end(), kNoToken), ids.end());
  }

 private:
  struct Merge {
    int32_t rank;
    int32_t result;
  };

  static int64_t pair_of(int64_t left, int64_t right) { return left << 32 | right; }

  int32_t id_of(const std::string& token) const {
    const int32_t id = vocabulary_.find(token);
    if (id == kNoToken) fail("the model uses the token ", shown(token), ", which is not in its vocabulary");
    return id;
  }

  /// A joined pair takes its left place, and leaves `kNoToken` in the right one.
  void merge(int64_t* symbols, int32_t count) const {
    struct Link {
      int32_t previous;
      int32_t next;
    };
    std::vector<Link> links(count);
    for (int32_t i = 0; i < count; ++i) links[i] = {i - 1, i + 1};
    const auto merge_at = [&](int32_t left) -> const Merge* {
      if (left < 0 || symbols[left] == kNoToken || links[left].next == count) return nullptr;
      const auto found = merges_.find(pair_of(symbols[left], symbols[links[left].next]));
      return found == merges_.end() ? nullptr : &found->second;
    };
    std::vector<int64_t> heap;  // of ranks and places
    heap.reserve(count);
    const auto offer = [&](int32_t left) {
      const Merge* found = merge_at(left);
      if (found == nullptr) return;
      heap.push_back(pair_of(found->rank, left));
      std::ranges::push_heap(heap, std::greater());
    };

    for (int32_t i = 0; i < count; ++i) offer(i);
    while (!heap.empty()) {
      std::ranges::pop_heap(heap, std::greater());
      const int64_t offered = heap.back();
      heap.pop_back();
      const auto left = static_cast<int32_t>(offered);
      const Merge* found = merge_at(left);
      if (found == nullptr || found->rank != offered >> 32) continue;  // one of the two has merged since
      const int32_t right = links[left].next;
      symbols[left] = found->result;
      symbols[right] = kNoToken;
      links[left].next = links[right].next;
      if (links[left].next < count) links[links[left].next].previous = left;
      offer(links[left].previous);
      offer(left);
    }
  }

  const Vocabulary& vocabulary_;
  std::unordered_map<int64_t, Merge> merges_;
  int32_t unknown_ = kNoToken;
  bool fuses_unknown_;
  bool falls_back_to_bytes_;
  bool prefers_whole_words_;
};

}  // namespace

WordModel make_bpe(const Json& description, Vocabulary& vocabulary) {
  return std::bind_front(&Bpe::encode, std::make_shared<const Bpe>(description, vocabulary));
}

}  // namespace lockstep::detail
