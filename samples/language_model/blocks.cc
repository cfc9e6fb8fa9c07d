#include "blocks.h"

#include <algorithm>

#include "common/fail.h"
#include "common/lines.h"

namespace lm {

using namespace lockstep;

Blocks::Blocks(const std::vector<std::string>& documents, const TextModel& text_model, int64_t context,
               bool packs) {
  if (context > text_model.model->sizes.context)
    samples::fail("--context is ", context, ", but the model has only ", text_model.model->sizes.context,
                  " positions");
  const auto cut_from = [&](int64_t first) {
    for (const int64_t last = std::ssize(ids_) - 1; first < last; first += context)
      spans_.emplace_back(first, std::min(first + context, last));
  };
  const samples::Ids& ends = text_model.ends;
  for (const std::string& document : documents) {
    const samples::Ids ids = text_model.tokenizer.encode(document);
    ids_.insert(ids_.end(), ids.begin(), ids.end());
    if (!packs) cut_from(std::ssize(ids_) - std::ssize(ids));
    if (packs && !document.empty() && !ids.empty() && !ends.empty() &&
        std::ranges::count(ends, ids.back()) == 0)
      ids_.push_back(static_cast<int32_t>(ends[0]));
  }
  if (packs) cut_from(0);
  if (spans_.empty())
    samples::fail("the data has no text of two tokens or more, so there is nothing to predict");
}

data::Sample Blocks::get(int64_t index) const {
  const auto [first, last] = spans_.at(index);
  const Tensor ids = tensor(samples::Ids(ids_.begin() + first, ids_.begin() + last + 1));
  return {ids.slice(0, 0, -1), ids.slice(0, 1)};
}

uint64_t Blocks::checksum() const {
  samples::Checksum sum;
  for (const int32_t id : ids_) sum.add(id);
  return sum.value;
}

// Padding comes last, so causality hides it.
std::vector<Tensor> collate(const std::vector<data::Sample>& rows) {
  return {samples::padded(rows, 0, 0), samples::padded(rows, 1, kIgnored)};
}

samples::Loss batch_loss(const Model& model, const data::Batch& batch) {
  return {model.loss(batch[0], batch[1]), (batch[1] != kIgnored).sum()};
}

}  // namespace lm
