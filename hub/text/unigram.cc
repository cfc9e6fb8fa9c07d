// The Unigram model. Each token has a log-probability, and a word is cut into those with the largest sum,
// which Viterbi's algorithm finds from left to right.

#include <algorithm>

#include <lockstep/hub/text/stages.h>
#include <lockstep/hub/text/unicode.h>

namespace lockstep::detail {
namespace {

class Unigram {
 public:
  Unigram(const Json& description, Vocabulary& vocabulary)
      : vocabulary_(vocabulary), falls_back_to_bytes_(member_or(description, "byte_fallback", false)) {
    for (const Json& entry : description.at("vocab")) {
      const std::string token = entry.at(0);
      vocabulary.add(token, std::ssize(scores_));
      tokens_.add(token, static_cast<int32_t>(scores_.size()));
      scores_.push_back(entry.at(1));
    }
    const Json& unknown = member(description, "unk_id");
    if (scores_.empty() ||
        !(unknown.is_null() || (unknown.is_number_integer() && unknown >= 0 && unknown < scores_.size())))
      fail("the Unigram model's vocabulary is empty, or its unk_id is not in it");
    unknown_ = member_or(description, "unk_id", kNoToken);
    unknown_score_ = *std::ranges::min_element(scores_) - 10;
  }

  void encode(std::string_view word, TokenIds& ids) const {
    const std::vector<Path> best = best_paths(word);
    const size_t first = ids.size();
    for (size_t end = word.size(), start = 0; end > 0; end = start) {
      start = end - best[end].length;
      if (best[end].token != unknown_) {
        ids.push_back(best[end].token);
        continue;
      }
      // A run of unknown characters is one token.
      while (start > 0 && best[start].token == unknown_) start -= best[start].length;
      const TokenIds spelled = spell_unknown(word.substr(start, end - start));
      ids.insert(ids.end(), spelled.rbegin(), spelled.rend());
    }
    std::reverse(ids.begin() + static_cast<int64_t>(first), ids.end());
  }

 private:
  /// The best way to cut the word up to some byte, and its last token.
  struct Path {
    double score = 0;
    int32_t token = kNoToken;
    uint32_t length = 0;  ///< 0 until there is a way
  };

  std::vector<Path> best_paths(std::string_view word) const {
    std::vector<Path> best(word.size() + 1);
    for (size_t start = 0, size = 0; start < word.size(); start += size) {
      size = first_character(word.substr(start)).size();
      const auto offer = [&](size_t length, int32_t token, double score) {
        Path& path = best[start + length];
        score += best[start].score;
        if (path.length == 0 || score > path.score) path = {score, token, static_cast<uint32_t>(length)};
      };
      bool is_known = false;
      tokens_.for_each_prefix(word.substr(start), [&](size_t length, int32_t token) {
        offer(length, token, scores_[token]);
        is_known = is_known || length == size;
      });
      if (!is_known) offer(size, unknown_, unknown_score_);
    }
    return best;
  }

  TokenIds spell_unknown(std::string_view text) const {
    if (const int32_t id = vocabulary_.find(text); id != kNoToken) return {id};
    if (TokenIds bytes; falls_back_to_bytes_ && vocabulary_.spell_in_bytes(text, bytes)) return bytes;
    if (unknown_ == kNoToken) fail("the tokenizer has no token for ", shown(text), ", and no unk_id");
    return {unknown_};
  }

  const Vocabulary& vocabulary_;
  PrefixTree tokens_;
  std::vector<double> scores_;
  int32_t unknown_ = kNoToken;
  double unknown_score_ = 0;
  bool falls_back_to_bytes_;
};

}  // namespace

WordModel make_unigram(const Json& description, Vocabulary& vocabulary) {
  return std::bind_front(&Unigram::encode, std::make_shared<const Unigram>(description, vocabulary));
}

}  // namespace lockstep::detail
