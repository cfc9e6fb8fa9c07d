#include "examples.h"

#include "common/fail.h"
#include "model.h"

namespace t5 {

using namespace lockstep;

Ids encode(const hub::Tokenizer& tokenizer, const std::string& text, int64_t limit, int64_t& truncated) {
  // One more than the limit shows whether the text goes on.
  Ids ids = tokenizer.encode(text, {.max_length = std::min<int64_t>(limit, INT32_MAX) + 1});
  if (std::ssize(ids) > limit) {
    ids.erase(ids.end() - 2);
    ++truncated;
  }
  return ids;
}

Examples::Examples(const Pairs& pairs, const hub::Tokenizer& tokenizer, const Limits& limits) {
  int64_t sources = 0;
  int64_t targets = 0;
  for (const data::TextPair& pair : pairs) {
    for (const Ids& ids : {encode(tokenizer, pair.source, limits.source, sources),
                           encode(tokenizer, pair.target, limits.target, targets)}) {
      ids_.insert(ids_.end(), ids.begin(), ids.end());
      starts_.push_back(std::ssize(ids_));
    }
  }
  if (sources + targets == 0) return;
  truncation_report =
      samples::joined("Truncated ", sources, " of ", pairs.size(), " sources to ", limits.source,
                      " tokens, and ", targets, " of ", pairs.size(), " targets to ", limits.target, ".\n");
}

data::Sample Examples::get(int64_t index) const {
  const auto text = [&](int64_t n) {
    return tensor(Ids(ids_.begin() + starts_.at(n), ids_.begin() + starts_.at(n + 1)));
  };
  return {text(2 * index), text(2 * index + 1)};
}

uint64_t Examples::checksum(const samples::Indices& indices) const {
  samples::Checksum sum;
  for (const int side : {0, 1}) {
    for (const int64_t index : indices) {
      for (int64_t i = starts_[2 * index + side]; i < starts_[2 * index + side + 1]; ++i) sum.add(ids_[i]);
    }
  }
  return sum.value;
}

std::vector<Tensor> collate(const std::vector<data::Sample>& rows) {
  // An id cannot tell what is padding: a text may contain <pad>.
  const Tensor source = samples::padded(rows, 0, -1);
  return {where(source < 0, kPad, source), source >= 0, samples::padded(rows, 1, kIgnored)};
}

}  // namespace t5
