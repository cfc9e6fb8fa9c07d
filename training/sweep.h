#pragma once

#include <concepts>
#include <cstdio>
#include <filesystem>
#include <functional>

#include <lockstep/dist/process_group.h>
#include <lockstep/training/tracker.h>

namespace lockstep::detail {
template <class T>
concept ScalarSetting = std::same_as<T, bool> || std::same_as<T, int64_t> || std::same_as<T, double> ||
                        std::same_as<T, std::string>;
template <class T>
concept SettingType = ScalarSetting<T> || (ScalarSetting<typename T::value_type> &&
                                           std::same_as<T, std::vector<typename T::value_type>>);
}  // namespace lockstep::detail

namespace lockstep::training {

/// One run of a sweep. Every rank gets the same.
struct Trial {
  /// From 0.
  int64_t number = 0;
  /// Nested parameters have names like "optimizer.lr", and so have the entries of a map. A list or a map
  /// itself is here as its JSON, and a setting that is null is absent.
  Config config = {};
  /// The sweep's seed. All trials get the same, so that their settings alone tell them apart.
  uint64_t seed = 0;
  /// For its trackers and other files. It exists, and is empty at the start.
  std::filesystem::path folder = {};
  /// Collective: tells `early_terminate` the sweep's metric so far, for example after each epoch. Rank 0's
  /// value counts. If it returns true, which it does on all ranks alike, return from the trial.
  std::function<bool(double metric)> report = [](double /*metric*/) { return false; };

  /// A setting as `bool`, `int64_t`, `double`, `std::string` or a `std::vector` of one of those; a whole
  /// number serves as either kind of number. It is an error if the setting has another type, or is absent
  /// and there is no `fallback`.
  template <detail::SettingType T>
  T get(const std::string& name, const std::optional<T>& fallback = {}) const;
};

using TrialMetrics = std::map<std::string, double>;

/// Trains once. Every rank calls it, and rank 0's metrics count. `group` is for the trial's `Accelerator`.
using TrialFunction = std::function<TrialMetrics(const Trial& trial, const dist::ProcessGroup& group)>;

struct TrialResult {
  Trial trial = {};
  /// Any that was not finite is NaN.
  TrialMetrics metrics = {};
  /// Why the trial failed, or else empty.
  std::string error = {};
  double seconds = 0;
  /// Whether `Trial::report` told it to stop. Never set for a trial that failed.
  bool stopped = false;
};

struct SweepOptions {
  /// The most trials in all, those of earlier runs in the folder included. `run_cap` limits them too.
  std::optional<int64_t> count = {};
  /// Decides the suggestions, and is passed to the trials.
  uint64_t seed = 0;
  /// The parameters that trials take. If any are given, a configuration with others is refused.
  std::vector<std::string> parameters = {};
  /// The metrics that trials return. If any are given, a configuration that asks for another is refused, and
  /// one without a `metric` minimises the first.
  std::vector<std::string> metrics = {};
  /// What else the results depend on, such as the data. A folder that was filled under another is refused.
  Config context = {};
  /// Unset: `dist::init_process_group()`, and again whenever a trial has broken the group.
  std::optional<dist::ProcessGroup> group = {};
  /// Where rank 0 prints a line per trial and the ranked table. Null shows nothing.
  std::FILE* file = stdout;
};

/// Collective: runs the sweep that `config` describes, a Weights & Biases configuration in YAML or JSON, or
/// goes on with it if `folder` holds its first trials. Each is added to `folder`/trials.jsonl. A trial fails,
/// and the sweep goes on, if it throws on any rank or its metric is missing or not finite. Every rank gets
/// all results: the best first, and the failed ones last. Only rank 0's `config` is read.
std::vector<TrialResult> run_sweep(const std::filesystem::path& config, const std::filesystem::path& folder,
                                   const TrialFunction& function, const SweepOptions& options = {});

/// Collective: the trial that `wandb agent` started this program for, or nothing if it did not. Rank 0 reads
/// the file that WANDB_SWEEP_PARAM_PATH names. Only `config` is set, and `report` returns false, since the
/// agent stops a trial with SIGTERM.
std::optional<Trial> wandb_agent_trial(const dist::ProcessGroup& group);

}  // namespace lockstep::training
