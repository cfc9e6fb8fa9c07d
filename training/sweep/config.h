#pragma once

#include <lockstep/training/sweep.h>
#include <lockstep/training/sweep/hyperband.h>
#include <lockstep/training/sweep/parameter.h>

namespace lockstep::detail {

/// A sweep's configuration file, checked.
struct SweepConfig {
  /// grid, random or bayes.
  std::string method = {};
  /// Empty if trials are not ranked.
  std::string metric = {};
  bool maximize = false;
  std::optional<double> target = {};
  std::optional<int64_t> run_cap = {};
  std::optional<Hyperband> early_terminate = {};
  /// By name.
  std::vector<SweepParameter> parameters = {};
  /// About what is valid, but probably not meant.
  std::vector<std::string> warnings = {};

  /// Lower is better. Nothing if the trial failed or there is no metric.
  std::optional<double> cost(const training::TrialResult& result) const;
};

SweepConfig read_sweep_config(const std::filesystem::path& path, const training::SweepOptions& options);

}  // namespace lockstep::detail
