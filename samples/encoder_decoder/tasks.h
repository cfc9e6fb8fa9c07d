// Training a T5, and generating with it.
#pragma once

#include "examples.h"
#include "folder.h"

namespace t5 {

constexpr const char* kOtherIdsNotice =
    "The ids are not those of the earlier run. Release 0.1.0, which began it, tokenised a few texts "
    "differently, "
    "so it is taken on trust that the data is the same.\n";

struct TrainSettings {
  /// What is trained from scratch, on bytes, if the run has no model.
  Config architecture = kSmallByteLevel;
  /// Freezes the embedding table too, which is the encoder's first layer, and a head that is tied to it.
  bool freeze_encoder = false;
  bool checkpoint_activations = false;
  Limits limits = {};
};

/// Collective: one whole run of `samples::fine_tune`. The rate is 3e-4 by default, or 1e-3 from scratch.
samples::RunResult train(lockstep::training::Accelerator& accelerator, const Pairs& pairs,
                         const samples::RunSettings& run, const TrainSettings& settings = {});

/// Per target token of a batch from `collate`.
samples::Loss batch_loss(const Model& model, const lockstep::data::Batch& batch);

/// For each source, the likeliest token again and again, up to and including an end token, but at most
/// `max_tokens`.
std::vector<Ids> generate(const Model& model, const std::vector<Ids>& sources, int64_t max_tokens,
                          const Ids& ends = {kEnd});

}  // namespace t5
