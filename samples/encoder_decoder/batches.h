// From pairs of texts to padded batches.
#pragma once

#include <lockstep/lockstep.h>

#include "tokenizer.h"

namespace t5 {

using Pairs = std::vector<lockstep::data::TextPair>;

/// The most tokens that are kept of a text, its end token included.
struct Limits {
  int64_t source = 512;
  int64_t target = 512;
};

/// Cuts `ids` to `limit`, the end token still last. Returns whether anything was lost.
bool truncate(Ids& ids, int64_t limit);

/// Tokenized pairs. A sample is {source ids, target ids}.
class Examples : public lockstep::data::Dataset {
 public:
  Examples(const Pairs& pairs, const Tokenizer& tokenizer, const Limits& limits = {});

  int64_t size() const override { return std::ssize(sources_.ends); }
  lockstep::data::Sample get(int64_t index) const override;

  /// A line that says how many texts were truncated. Empty if none was.
  std::string truncation_report() const;
  /// Of all the ids, in their order.
  uint64_t checksum() const;

 private:
  /// All in one array. Millions of small ones, between SentencePiece's own, would make each allocation slow.
  struct Texts {
    Ids ids;
    std::vector<size_t> ends;
    int64_t truncated = 0;

    void add(const std::string& text, const Tokenizer& tokenizer, int64_t limit);
    lockstep::Tensor get(int64_t index) const;
  };

  Limits limits_;
  Texts sources_;
  Texts targets_;
};

/// The rows as one i64 matrix, as wide as the longest.
lockstep::Tensor padded(const std::vector<Ids>& rows, int64_t filler);
/// False where `padded` fills in. An id cannot tell: a text may contain <pad>.
lockstep::Tensor mask_of(const std::vector<Ids>& rows);
/// Makes {source, mask, labels} of samples of `Examples`.
std::vector<lockstep::Tensor> collate(const std::vector<lockstep::data::Sample>& samples);

struct Split {
  Pairs training = {};
  Pairs held_out = {};
};

/// Holds out `count` pairs: by default a tenth, rounded up, and at most 256, but never the only one. Which
/// ones depends on nothing but the number of pairs, so runs can be compared.
Split hold_out(const Pairs& pairs, std::optional<int64_t> count = {});

}  // namespace t5
