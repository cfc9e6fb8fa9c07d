#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include <lockstep/training/sweep/gaussian_process.h>
#include <lockstep/training/sweep/search.h>

namespace lockstep::detail {
namespace {

using training::Config;
using History = std::vector<training::TrialResult>;

// A fit's time grows with the cube of the number of trials.
constexpr size_t kMaxModelled = 128;
constexpr int kRandomCandidates = 256;
constexpr int kNearbyCandidates = 256;

/// The standard fixes the engine's output, but not that of its distributions.
class Draws {
 public:
  Draws(uint64_t seed, size_t trial) {
    std::seed_seq words = {seed & 0xFFFFFFFF, seed >> 32, uint64_t{trial}};
    engine_.seed(words);
  }

  /// Strictly between 0 and 1.
  double uniform() { return (static_cast<double>(engine_() >> 12) + 0.5) * 0x1p-52; }

 private:
  std::mt19937_64 engine_;
};

/// The last name varies fastest, as in W&B.
std::optional<Config> grid_point(const SweepConfig& sweep, int64_t index) {
  Config config;
  for (size_t i = sweep.parameters.size(); i-- > 0;) {
    const SweepParameter& parameter = sweep.parameters[i];
    config[parameter.name] = parameter.grid_value(index % parameter.grid_size());
    index /= parameter.grid_size();
  }
  if (index > 0) return {};
  return config;
}

Config random_point(const SweepConfig& sweep, Draws& draws) {
  Config config;
  for (const SweepParameter& parameter : sweep.parameters)
    config[parameter.name] = parameter.quantile(draws.uniform());
  return config;
}

Config point_near(const SweepConfig& sweep, Config config, Draws& draws) {
  const double radius = 0.3 * std::pow(0.02, draws.uniform());
  for (const SweepParameter& parameter : sweep.parameters) {
    Setting& value = config[parameter.name];
    if (parameter.kind != SweepParameter::Kind::Values) {
      const double u = parameter.position(value) + radius * (2 * draws.uniform() - 1);
      value = parameter.quantile(std::clamp(u, 1e-4, 1 - 1e-4));
    } else if (draws.uniform() < 0.25) {
      value = parameter.quantile(draws.uniform());
    }
  }
  return config;
}

/// Costs between 0 and about 10, with failed trials as bad as the worst. The worse half is compressed, or one
/// diverged trial would make all others look alike.
std::vector<double> tamed_costs(const SweepConfig& sweep, const History& history,
                                std::vector<double> finished) {
  std::ranges::sort(finished);
  const double best = finished.front();
  const auto above =
      std::upper_bound(finished.begin() + (std::ssize(finished) - 1) / 2, finished.end() - 1, best);
  const double unit = *above / 2 - best / 2;
  std::vector<double> costs;
  for (const training::TrialResult& result : history) {
    const std::optional<double> cost = sweep.cost(result);
    const double x = unit > 0 ? (cost.value_or(finished.back()) / 2 - best / 2) / unit : cost ? 0 : 1;
    costs.push_back(x <= 1 ? x : 1 + std::log(std::min(x, 1e4)));
  }
  return costs;
}

class BayesSearch {
 public:
  BayesSearch(const SweepConfig& sweep, const History& history, Draws& draws)
      : sweep_(sweep), history_(history), draws_(draws) {
    for (const SweepParameter& parameter : sweep.parameters) {
      if (parameter.values.size() != 1) varied_.push_back(&parameter);
    }
    for (const training::TrialResult& result : history) {
      tried_.insert(result.trial.config);
      if (const std::optional<double> cost = sweep.cost(result)) finished_.push_back(*cost);
    }
  }

  Config next() {
    Config chosen = random_point(sweep_, draws_);
    for (int i = 0; i < kRandomCandidates && tried_.contains(chosen); ++i)
      chosen = random_point(sweep_, draws_);
    if (history_.size() < std::clamp<size_t>(varied_.size() + 2, 4, 10) || finished_.size() < 2 ||
        varied_.empty())
      return chosen;

    const std::vector<double> costs = tamed_costs(sweep_, history_, finished_);
    std::vector<size_t> ranking(costs.size());
    std::iota(ranking.begin(), ranking.end(), 0);
    std::ranges::stable_sort(ranking, {}, [&](size_t i) { return costs[i]; });
    const GaussianProcess model = fit(costs, ranking);

    // Candidates are real settings, rounded and all, so that none is valued for what it cannot be.
    double most = -1;
    const auto consider = [&](Config candidate) {
      if (tried_.contains(candidate)) return;
      if (const double gain = model.expected_improvement(locate(candidate)); gain > most) {
        most = gain;
        chosen = std::move(candidate);
      }
    };
    for (int i = 0; i < kRandomCandidates; ++i) consider(random_point(sweep_, draws_));
    for (int i = 0; i < kNearbyCandidates; ++i) {
      const bool refine = i >= kNearbyCandidates / 2;
      consider(point_near(sweep_, refine ? chosen : history_[ranking[i % 2]].trial.config, draws_));
    }
    return chosen;
  }

 private:
  GaussianProcess::Point locate(const Config& config) const {
    GaussianProcess::Point point;
    point.reserve(varied_.size());
    for (const SweepParameter* parameter : varied_)
      point.push_back(parameter->position(config.at(parameter->name)));
    return point;
  }

  /// Of a long history, the best trials and the latest ones.
  GaussianProcess fit(const std::vector<double>& costs, std::vector<size_t> ranking) const {
    if (ranking.size() > kMaxModelled) {
      std::sort(ranking.begin() + kMaxModelled / 2, ranking.end(), std::greater());
      ranking.resize(kMaxModelled);
    }
    std::vector<GaussianProcess::Point> points;
    std::vector<double> values;
    for (const size_t i : ranking) {
      points.push_back(locate(history_[i].trial.config));
      values.push_back(costs[i]);
    }
    std::vector<bool> ordered(varied_.size());
    std::transform(varied_.begin(), varied_.end(), ordered.begin(), std::mem_fn(&SweepParameter::ordered));
    return {std::move(points), std::move(values), std::move(ordered)};
  }

  const SweepConfig& sweep_;
  const History& history_;
  Draws& draws_;
  std::vector<const SweepParameter*> varied_;
  std::set<Config> tried_;
  std::vector<double> finished_;
};

}  // namespace

std::optional<Config> suggest(const SweepConfig& sweep, uint64_t seed, const History& history) {
  if (sweep.method == "grid") return grid_point(sweep, std::ssize(history));
  Draws draws(seed, history.size());
  return sweep.method == "random" ? random_point(sweep, draws) : BayesSearch(sweep, history, draws).next();
}

}  // namespace lockstep::detail
