#pragma once

#include <functional>
#include <iosfwd>

#include "batches.h"

namespace t5 {

enum class OptimizerKind { AdamW, Adafactor };

/// "adamw" or "adafactor". Any other name is an error.
OptimizerKind parse_optimizer(const std::string& name);

struct TrainSettings {
  /// A Hugging Face folder. If it is empty, a byte-level `architecture` is trained from scratch.
  std::filesystem::path model = {};
  Config architecture = small_byte_level_config();
  /// Receives the model, and checkpoints in `out/checkpoints`. If it is empty, nothing is written.
  std::filesystem::path out = {};
  /// Continues from the newest checkpoint in `out`, if there is one.
  bool resume = false;
  /// In all, those before a resumption included.
  int64_t steps = 1000;
  /// Pairs per rank and backward.
  int64_t batch_size = 8;
  OptimizerKind optimizer = OptimizerKind::AdamW;
  /// Unset: 3e-4, or 1e-3 from scratch.
  std::optional<double> lr = {};
  int64_t warmup_steps = 0;
  double max_grad_norm = 1;
  /// Freezes the embedding table too, which is the encoder's first layer, and a head that is tied to it.
  bool freeze_encoder = false;
  bool checkpoint_activations = false;
  Limits limits = {};
  /// As in `hold_out`. With none held out, training pairs are scored instead.
  std::optional<int64_t> held_out = {};
  int64_t eval_every = 100;
  int64_t save_every = 500;
  /// Obeys `should_stop()`, for which the accelerator needs `catch_signals`.
  bool stop_on_signal = false;
  /// Rank 0 reports here, and shows a progress bar. Null is silent.
  std::ostream* report = nullptr;
  /// Every rank calls it with the held-out loss of each validation but the one before training. If it returns
  /// true, which it must on all ranks or none, the run ends as if that step were its last.
  std::function<bool(double loss)> ends_early = {};
};

struct TrainResult {
  /// The held-out loss per target token, after and before training. The same on every rank.
  double loss = 0;
  double initial_loss = 0;
  int64_t steps = 0;
  int64_t skipped_steps = 0;
  /// What this rank put into collectives during the last step.
  int64_t bytes_per_step = 0;
  /// A signal ended the run early. It left a checkpoint, but no model and no `loss`.
  bool interrupted = false;
};

/// Collective: one whole run, after which the accelerator cannot train again. It sets the device, the
/// precision, the accumulation and the seed, and its trackers receive "train_loss", "held_out_loss" and
/// "grad_norm".
TrainResult train(lockstep::training::Accelerator& accelerator, const Pairs& pairs,
                  const TrainSettings& settings = {});

}  // namespace t5
