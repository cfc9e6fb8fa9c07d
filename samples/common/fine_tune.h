// The training run that the samples with pretrained models share: validation, logs, checkpoints and exact
// resuming.
#pragma once

#include <functional>
#include <iosfwd>

#include <lockstep/lockstep.h>

namespace samples {

struct RunSettings {
  /// A Hugging Face folder. If it is empty, a small model is trained from scratch.
  std::filesystem::path model = {};
  /// Receives the model, and checkpoints in `out/checkpoints`. If it is empty, nothing is written.
  std::filesystem::path out = {};
  /// Continues from the newest checkpoint in `out`, if there is one.
  bool resume = false;
  /// In all, those before a resumption included.
  int64_t steps = 1000;
  /// Per rank and backward.
  int64_t batch_size = 8;
  /// Or "adafactor".
  std::string optimizer = "adamw";
  /// Unset: the task's.
  std::optional<double> lr = {};
  int64_t warmup_steps = 0;
  double max_grad_norm = 1;
  /// As in `hold_out`. With none held out, training samples are scored instead.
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

struct RunResult {
  /// The held-out loss, after and before training. The same on every rank.
  double loss = 0;
  double initial_loss = 0;
  int64_t steps = 0;
  int64_t skipped_steps = 0;
  /// What this rank put into collectives during the last step.
  int64_t bytes_per_step = 0;
  /// A signal ended the run early. It left a checkpoint, but no model and no `loss`.
  bool interrupted = false;
};

/// The mean over a batch's tokens or images, and their number.
struct Loss {
  lockstep::Tensor mean;
  lockstep::TensorOrScalar count;
};

using Indices = std::vector<int64_t>;
using DatasetPointer = std::shared_ptr<const lockstep::data::Dataset>;

/// What a sample brings to a run.
struct Task {
  /// The model, or its adapters.
  lockstep::nn::Module& trained;
  DatasetPointer data;
  /// The same samples without augmentation, if `data` has any.
  DatasetPointer plain_data = {};
  /// The run sets the batch size and the order.
  lockstep::data::DataLoaderOptions loader = {};
  /// Training then drops an epoch's last batch if a rank would get a single sample.
  bool needs_two_samples = false;
  std::function<Loss(const lockstep::data::Batch&)> loss;
  double default_lr;
  /// What the samples are, such as "pairs".
  std::string noun;
  /// Lines for the report.
  std::string notice = {};
  /// For the trackers, besides the run's settings.
  lockstep::training::Config logged = {};
  /// Describes the task, with these samples to train on. A run resumes only under the same description.
  std::function<std::string(const Indices&)> describe;
  /// Whether a save's description, though it differs, is an earlier release's words for the wanted one.
  std::function<bool(const std::string& saved, const std::string& wanted)> is_older_form = {};
  /// Rank 0 writes the result into a folder.
  std::function<void(const std::filesystem::path&)> save;
};

/// Collective: one whole run, after which the accelerator cannot train again. It sets the device, the
/// precision, the accumulation and the seed, and its trackers receive "train_loss", "held_out_loss" and
/// "grad_norm".
RunResult fine_tune(lockstep::training::Accelerator& accelerator, const Task& task,
                    const RunSettings& settings);

struct Split {
  Indices training = {};
  Indices held_out = {};
};

/// Holds out `count` of `total` samples: by default a tenth, rounded up, and at most 256, but never the only
/// one. Which ones depends on nothing but their number, so runs can be compared.
Split hold_out(int64_t total, std::optional<int64_t> count = {}, const std::string& noun = "samples");

struct Score {
  double loss = 0;
  int64_t count = 0;
};

/// Collective: the mean loss, without gradients, in the model's mode. One that is not finite is an error.
Score score(const lockstep::training::Accelerator& accelerator, DatasetPointer data,
            const lockstep::data::DataLoaderOptions& loader,
            const std::function<Loss(const lockstep::data::Batch&)>& loss);

/// FNV-1a, on whole numbers instead of bytes.
struct Checksum {
  void add(int64_t number) { value = (value ^ static_cast<uint64_t>(number)) * 0x100000001b3; }
  void add_file(const std::filesystem::path& path);

  uint64_t value = 0xcbf29ce484222325;
};

}  // namespace samples
