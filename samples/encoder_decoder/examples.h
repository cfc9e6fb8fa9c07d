// From pairs of texts to padded batches.
#pragma once

#include "common/fine_tune.h"
#include "common/lines.h"

namespace t5 {

using samples::Ids;
using Pairs = std::vector<lockstep::data::TextPair>;

/// The most tokens that are kept of a text, its end token included.
struct Limits {
  int64_t source = 512;
  int64_t target = 512;
};

/// At most `limit` ids, the end token still last. It counts in `truncated` if any were lost.
Ids encode(const lockstep::hub::Tokenizer& tokenizer, const std::string& text, int64_t limit,
           int64_t& truncated);

/// Tokenized pairs. A sample is {source ids, target ids}.
class Examples : public lockstep::data::Dataset {
 public:
  Examples(const Pairs& pairs, const lockstep::hub::Tokenizer& tokenizer, const Limits& limits = {});

  int64_t size() const override { return std::ssize(starts_) / 2; }
  lockstep::data::Sample get(int64_t index) const override;
  /// Of those samples' sources, and then of their targets.
  uint64_t checksum(const samples::Indices& indices) const;

  /// A line that says how many texts were truncated. Empty if none was.
  std::string truncation_report;

 private:
  /// Each source and then its target, all in one array: millions of small ones would take far more memory.
  std::vector<int32_t> ids_;
  std::vector<int64_t> starts_ = {0};
};

/// Makes {source, mask, labels} of samples of `Examples`.
std::vector<lockstep::Tensor> collate(const std::vector<lockstep::data::Sample>& rows);

}  // namespace t5
