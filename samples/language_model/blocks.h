// From documents to batches of tokens.
#pragma once

#include "common/fine_tune.h"
#include "folder.h"

namespace lm {

/// Stretches of up to `context` tokens. A sample is {tokens, the token after each}, so every token but a
/// document's first is predicted exactly once.
class Blocks : public lockstep::data::Dataset {
 public:
  /// With `packs`, the documents run on as one, each followed by the model's end token, and only the last
  /// block is short. Otherwise each starts a block, and has only the tokens that the tokenizer gives it.
  Blocks(const std::vector<std::string>& documents, const TextModel& text_model, int64_t context, bool packs);

  int64_t size() const override { return std::ssize(spans_); }
  lockstep::data::Sample get(int64_t index) const override;
  /// Of all the tokens.
  uint64_t checksum() const;

 private:
  std::vector<int32_t> ids_;
  std::vector<std::pair<int64_t, int64_t>> spans_;
};

/// Makes {ids, labels} of samples of `Blocks`.
std::vector<Tensor> collate(const std::vector<lockstep::data::Sample>& rows);
/// Per predicted token of such a batch.
samples::Loss batch_loss(const Model& model, const lockstep::data::Batch& batch);

}  // namespace lm
