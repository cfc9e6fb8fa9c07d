// One trial: a whole training run of T5, with its own accelerator, model, optimizer and trackers.
#pragma once

#include <lockstep/lockstep.h>

#include "encoder_decoder/tasks.h"

namespace sweep {

/// What all trials have in common. `settings` holds the defaults for what a sweep leaves out.
struct Job {
  t5::Pairs pairs = {};
  samples::RunSettings settings = {};
  t5::TrainSettings model = {};
  std::optional<lockstep::Device> device = {};
  lockstep::dist::DataParallelOptions data_parallel = {};
  /// If set, each trial is also a run in Weights & Biases.
  std::optional<lockstep::training::WandbOptions> wandb = {};
};

inline lockstep::DType parse_precision(const std::string& name) {
  if (name == "fp32") return lockstep::DType::F32;
  if (name == "bf16") return lockstep::DType::BF16;
  if (name == "fp16") return lockstep::DType::F16;
  throw lockstep::Error("the precision must be fp32, bf16 or fp16, not '" + name + "'");
}

inline lockstep::training::TrialMetrics run_trial(const Job& job, const lockstep::training::Trial& trial,
                                                  const lockstep::dist::ProcessGroup& group) {
  using namespace lockstep::training;

  samples::RunSettings settings = job.settings;
  settings.steps = trial.get<int64_t>("steps", settings.steps);
  settings.optimizer = trial.get<std::string>("optimizer", "adamw");
  if (trial.config.contains("lr")) settings.lr = trial.get<double>("lr");

  JsonLinesTracker json_lines(trial.folder);
  TensorBoardTracker tensorboard(trial.folder);
  WandbTracker wandb(job.wandb.value_or(WandbOptions()));
  Accelerator accelerator({.precision = parse_precision(trial.get<std::string>("precision", "fp32")),
                           .seed = trial.seed,
                           .device = job.device,
                           .group = group,
                           .data_parallel = job.data_parallel,
                           .catch_signals = settings.stop_on_signal});
  accelerator.prepare("json_lines", json_lines);
  accelerator.prepare("tensorboard", tensorboard);
  if (job.wandb) accelerator.prepare("wandb", wandb);
  accelerator.log_config(trial.config);

  // Hyperband reads the log under `wandb agent`, and the reports in a local sweep.
  settings.ends_early = [&](double loss) {
    accelerator.log({{"loss", loss}});
    return trial.report(loss);
  };
  const samples::RunResult result = t5::train(accelerator, job.pairs, settings, job.model);
  accelerator.log({{"skipped_steps", result.skipped_steps}});
  return {{"loss", result.loss}, {"skipped_steps", static_cast<double>(result.skipped_steps)}};
}

}  // namespace sweep
