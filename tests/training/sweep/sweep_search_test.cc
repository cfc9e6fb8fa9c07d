// Configurations and the settings that they suggest, without running a sweep.

#include <algorithm>
#include <cmath>
#include <fstream>
#include <set>

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/training/sweep/search.h>

#include "support/checks.h"
#include "support/ranks.h"

namespace lockstep::test {
namespace {

using detail::Setting;
using training::Config;
using History = std::vector<training::TrialResult>;

detail::SweepConfig read(const std::string& text, const training::SweepOptions& options = {}) {
  const std::string path = shared_folder() + "/sweep.yaml";
  std::ofstream(path, std::ios::binary) << text;
  return detail::read_sweep_config(path, options);
}

detail::SweepParameter parameter(const std::string& body, const std::string& method = "random") {
  return read("method: " + method + "\nparameters:\n  x: {" + body + "}\n").parameters.at(0);
}

Verdict refused(const std::string& text, std::vector<std::string> parts) {
  parts.insert(parts.end(), {"^run_sweep", "sweep.yaml"});
  return throws([&] { read(text); }, parts);
}

double real(const Config& config, const std::string& name) { return *detail::as_number(config.at(name)); }

/// A NaN loss stands for a failed trial.
History search(const detail::SweepConfig& sweep, uint64_t seed, size_t count,
               const std::function<double(const Config&)>& loss) {
  History history;
  while (history.size() < count) {
    const std::optional<Config> config = detail::suggest(sweep, seed, history);
    if (!config) break;
    const double value = loss(*config);
    history.push_back({.trial = {.config = *config},
                       .metrics = {{"loss", value}},
                       .error = std::isnan(value) ? "failed" : ""});
  }
  return history;
}

double lowest_cost(const detail::SweepConfig& sweep, const History& history) {
  double lowest = INFINITY;
  for (const auto& result : history) lowest = std::min(lowest, sweep.cost(result).value_or(INFINITY));
  return lowest;
}

TEST(SweepConfig, YamlAndJsonGiveTheSameSweep) {
  for (const char* text :
       {"program: train.py\nname: a b\ncommand: ['${env}', x]\nmethod: bayes  # best\nrun_cap: 5\n"
        "metric:\n  name: loss\n  goal: maximize\nparameters:\n  lr: {min: 1e-4, max: 1}\n  a:\n    "
        "parameters:\n"
        "      b:\n        values: [no, 'no', 1_000, -.5]\n",
        "\xEF\xBB\xBF---\r\nmethod:\xC2\xA0"
        "Bayes\r\nrun_cap: 5\r\nmetric: {name: loss, goal: maximize}\r\nparameters:\r\n"
        "  lr: {<<: {min: 0.0001, max: 7}, max: 1.0}\r\n  a.b: {values: [False, \"no\", +1000, -5E-1]}\r\n",
        "{\n\t\"method\":\"bayes\",\"run_cap\":5,\"name\":\"\\ud83d\\ude00\\/"
        "\",\n\t\"metric\":{\"name\":\"loss\",\"goal\":\"maximize\"},\n"
        "\t\"parameters\":{\"lr\":{\"min\":1e-04,\"max\":1},\"a.b\":{\"values\":[false,\"no\",1000,-0.5]}}"
        "\n}"}) {
    const detail::SweepConfig sweep = read(text);
    EXPECT_EQ(sweep.method, "bayes");
    EXPECT_EQ(sweep.metric, "loss");
    EXPECT_TRUE(sweep.maximize);
    EXPECT_EQ(sweep.run_cap, 5);
    ASSERT_EQ(sweep.parameters.size(), 2);
    EXPECT_EQ(sweep.parameters[0].name, "a.b");
    EXPECT_EQ(sweep.parameters[0].values, (std::vector<Setting>{false, "no", int64_t{1000}, -0.5}));
    EXPECT_EQ(sweep.parameters[1].describe(), "uniform(0.0001, 1)");
  }
  const auto aliased = read("method: grid\nparameters:\n  a: &p {values: [1, 2]}\n  b: *p\n");
  EXPECT_EQ(aliased.parameters.at(1).describe(), "[1, 2]");
}

TEST(SweepConfig, WhatIsNotSupportedIsRefusedByNameAndLine) {
  const std::string start = "method: random\nparameters:\n  x: {value: 1}\n";
  for (const auto& [more, part] : std::vector<std::pair<std::string, std::string>>{
           {"early_terminate: {type: hyperband, min_iter: 3}", "needs a 'metric'"},
           {"early_stop: {type: hyperband}", "'early_stop'"},
           {"metric: {name: loss, gaol: minimize}", "'gaol'"},
           {"metric: {name: loss, goal: minimise}", "'minimise'"},
           {"metric: {name: loss, impute: mean}", "'impute'"},
           {"metric: loss", "'name'"},
           {"run_cap: 0", "'run_cap'"},
           {"run_cap: '3'", "the string '3'"},
           {"method: grid", "twice"},
           {"  y: 3", "'value'"},
           {"  y: {distribution: gamma, a: 1}", "'gamma'"},
           {"  y: {distribution: beta, a: 0}", "'a'"},
           {"  y: {distribution: beta, min: 0}", "'min'"},
           {"  y: {vales: [1]}", "'vales'"},
           {"  y: {values: [1], min: 0}", "'min'"},
           {"  y: {min: 0, max: 1, q: 2}", "'q'"},
           {"  y: {min: 0}", "'max'"},
           {"  y: {min: 2, max: 1}", "above"},
           {"  y: {min: 0, max: .inf}", "finite"},
           {"  y: {values: []}", "list of 1 to"},
           {"  y: {values: [[1, .nan]]}", "not finite"},
           {"  y: {value: {a.b: 1, a: {b: 2}}}", "two settings are called 'y.a.b'"},
           {"  y: {value: {" + std::string(255, 'k') + ": 1}}", "256 bytes"},
           {"  y: {values: [1, 2], probabilities: [0.5, 0.6]}", "sum to 1"},
           {"  y: {distribution: log_uniform_values, min: 0, max: 1}", "positive"},
           {"  y: {distribution: log_uniform, min: 1, max: 1000}", "logarithms"},
           {"  y: {distribution: q_uniform, min: 0, max: 1e30, q: 1}", "overflow"},
           {"  y: {distribution: q_normal, q: 0}", "'q'"},
           {"  y: {distribution: int_uniform, min: 0.5, max: 2}", "whole"},
           {"  y: {value: !!python/tuple a}", "tag"},
           {"\ty: {value: 1}", "tab"}}) {
    EXPECT_TRUE(refused(start + more + "\n", {"line 4", part})) << more;
  }
  for (const auto& [rule, part] : std::vector<std::pair<std::string, std::string>>{
           {"min_iter: 3", "'type'"},
           {"type: envelope", "'envelope'"},
           {"type: hyperband", "'min_iter', or 'max_iter' and 's'"},
           {"type: hyperband, max_iter: 9", "'min_iter', or 'max_iter' and 's'"},
           {"type: hyperband, max_iter: 2, s: 1", "at least 'eta'"},
           {"type: hyperband, max_iter: 9, s: 101", "'s'"},
           {"type: hyperband, min_iter: 0", "'min_iter'"},
           {"type: hyperband, min_iter: 1.5", "whole"},
           {"type: hyperband, min_iter: 1, eta: 1", "'eta'"},
           {"type: hyperband, min_iter: 1, strict: 1", "'strict'"},
           {"type: hyperband, miniter: 1", "'miniter'"}}) {
    EXPECT_TRUE(refused(detail::concat(start, "early_terminate: {", rule, "}\nmetric: {name: loss}"),
                        {"line 4", part}))
        << rule;
  }
  EXPECT_TRUE(refused(start + "  y: {value: {a: 1}}\n  y.a: {value: 2}", {"line 5", "'y.a'", "twice"}));
  EXPECT_TRUE(refused("", {"empty"}));
  EXPECT_TRUE(refused("method: grid\n", {"'parameters'"}));
  EXPECT_TRUE(refused(start + "name: \"open\nrun_cap: 3\n", {"not valid YAML"}));
  EXPECT_TRUE(refused(start + "---\n" + start, {"line 5", "second document"}));
  EXPECT_TRUE(refused(",", {"comma"}));
  EXPECT_TRUE(refused("method: bayes\nparameters: {x: {value: 1}}", {"'metric'"}));
  EXPECT_TRUE(refused("method: grid\nparameters: {x: {min: 0.0, max: 1.0}}", {"'x'", "grid"}));
  EXPECT_TRUE(throws([&] { read(start, {.parameters = {"lr", "steps"}}); }, {"line 3", "'x'", "lr, steps"}));
  EXPECT_TRUE(throws([&] { read(start + "metric: {name: acc}", {.metrics = {"loss"}}); }, {"'acc'", "loss"}));
}

TEST(SweepConfig, SizeNestingAndAliasesAreLimited) {
  EXPECT_TRUE(refused("#" + std::string(1 << 20, ' '), {"1 MiB"}));
  EXPECT_TRUE(refused("a: " + std::string(1000, '['), {"32 levels"}));
  EXPECT_TRUE(refused("a: &a [*a]", {"contains it"}));
  std::string text = "a0: &a0 " + std::string(1000, 'x') + "\n";
  for (int i = 1; i < 30; ++i) text += detail::concat("a", i, ": &a", i, " [*a", i - 1, ", *a", i - 1, "]\n");
  EXPECT_TRUE(refused(text, {"aliases", "32 MiB"}));
}

TEST(SweepConfig, DistributionsHaveTheQuantilesThatWandbDefines) {
  // The standard normal distribution is at 0.975 there.
  constexpr double kZ = 1.959963984540054;
  for (const auto& [body, u, expected] : std::vector<std::tuple<std::string, double, double>>{
           {"min: 1, max: 3.0", 0.25, 1.5},
           {"distribution: uniform, min: 1, max: 3", 0.25, 1.5},
           {"distribution: log_uniform, min: -4, max: 0", 0.25, std::exp(-3)},
           {"distribution: log_uniform_values, min: 1e-5, max: 1e-1", 0.25, 1e-4},
           {"distribution: inv_log_uniform, min: 0, max: 4", 0.25, std::exp(-3)},
           {"distribution: inv_log_uniform_values, min: 1e-5, max: 1e-1", 0.25, 1e-4},
           {"distribution: beta", 0.3, 0.3},
           {"distribution: beta, a: 2", 0.25, 0.5},
           {"distribution: normal", 0.975, kZ},
           {"distribution: normal, mu: 1, sigma: 2", 0.025, 1 - 2 * kZ},
           {"distribution: log_normal, mu: 1, sigma: 2", 0.975, std::exp(1 + 2 * kZ)}}) {
    const detail::SweepParameter x = parameter(body);
    EXPECT_NEAR(std::get<double>(x.quantile(u)), expected, 1e-12 * std::abs(expected)) << body;
    EXPECT_NEAR(x.position(expected), u, 1e-12) << body;
  }
  for (const auto& [body, u, expected] : std::vector<std::tuple<std::string, double, Setting>>{
           {"min: 1, max: 3", 0.33, int64_t{1}},
           {"min: 1, max: 3", 0.67, int64_t{3}},
           {"distribution: q_uniform, min: 0, max: 1, q: 0.1", 0.28, 0.3},
           {"distribution: q_uniform, min: 0, max: 10", 0.25, 2.0},
           {"distribution: q_uniform, min: 0, max: 100, q: 8", 0.3, int64_t{32}},
           {"distribution: q_log_uniform, min: 0, max: 4, q: 2", 0.5, int64_t{8}},
           {"distribution: q_log_uniform_values, min: 10, max: 1000, q: 8", 0.6, int64_t{160}},
           {"distribution: q_normal, sigma: 10, q: 3", 0.975, int64_t{21}},
           {"distribution: q_log_normal, q: 0.5", 0.975, 7.0},
           {"distribution: q_beta, a: 2, q: 0.25", 0.3, 0.5},
           {"values: [a, b, c], probabilities: [0.1, 0, 0.9]", 0.09, "a"},
           {"values: [a, b, c], probabilities: [0.1, 0, 0.9]", 0.11, "c"},
           {"distribution: constant, value: 2.0", 0.5, 2.0}}) {
    EXPECT_EQ(parameter(body).quantile(u), expected) << body;
  }
}

TEST(SweepConfig, BetaQuantilesAreThoseOfWandbsPackage) {
  const auto cases =
      nlohmann::json::parse(std::ifstream(LOCKSTEP_TEST_DIR "/reference/sweeps.json")).at("beta");
  ASSERT_EQ(cases.size(), 6);
  for (const auto& shape : cases) {
    const auto x = parameter(detail::concat("distribution: beta, a: ", shape["a"], ", b: ", shape["b"]));
    for (const auto& [u, expected] : shape["quantiles"].get<std::vector<std::pair<double, double>>>()) {
      EXPECT_NEAR(std::get<double>(x.quantile(u)), expected, 1e-10 * expected) << shape;
      EXPECT_NEAR(x.position(expected), u, 1e-10) << shape;
    }
  }
  // At the limits, a symmetric distribution still has half of its mass on either side.
  EXPECT_NEAR(std::get<double>(parameter("distribution: beta, a: 1e6, b: 1e6").quantile(0.5)), 0.5, 1e-9);
  EXPECT_NEAR(parameter("distribution: beta, a: 1e-6, b: 1e-6").position(0.5), 0.5, 1e-9);
}

TEST(SweepConfig, AProgramMayDeclareAMapWholeOrByItsEntries) {
  const std::string text = "method: grid\nparameters: {adam: {values: [{lr: 1}, {lr: 2, eps: 3}]}}";
  EXPECT_EQ(read(text, {.parameters = {"adam"}}).parameters.at(0).values.size(), 2);
  EXPECT_EQ(read(text, {.parameters = {"adam.lr", "adam.eps"}}).parameters.at(0).values.size(), 2);
  EXPECT_TRUE(throws([&] { read(text, {.parameters = {"adam.lr"}}); }, {"'adam.eps' is not known"}));
}

TEST(SweepConfig, KeysThatOnlyWandbsServiceActsOnAreTaken) {
  const std::string rest =
      "\njob: team/project/job:latest\nimage_uri: image\nparameters: {x: {value: 1}}\n"
      "metric: {name: loss, impute: latest, impute_while_running: best}";
  EXPECT_TRUE(read("method: random" + rest).warnings.empty());
  EXPECT_TRUE(read("method: bayes" + rest).warnings.at(0).starts_with("'impute' is ignored"));
}

TEST(SweepConfig, LogUniformWithLikelyValuesForBoundsIsPointedOut) {
  const auto sweep =
      read("method: random\nparameters: {lr: {distribution: log_uniform, min: 1e-4, max: 0.1}}");
  ASSERT_EQ(sweep.warnings.size(), 1);
  EXPECT_NE(sweep.warnings[0].find("log_uniform_values"), std::string::npos);
}

TEST(SweepSearch, AGridVisitsEachCombinationOnceWithTheLastNameFastest) {
  const auto sweep =
      read("method: grid\nparameters:\n  b: {values: [x, y, x]}\n  a: {min: 1, max: 3}\n  c: {value: 0}");
  std::string visited;
  for (const auto& result : search(sweep, 0, 100, [](const Config&) { return 0; }))
    visited += detail::to_text(result.trial.config.at("a")) + detail::to_text(result.trial.config.at("b"));
  EXPECT_EQ(visited, "1x1y2x2y3x3y");
  const auto stepped = parameter("distribution: q_uniform, min: 0.1, max: 0.4, q: 0.1", "grid");
  EXPECT_EQ(stepped.grid_size(), 3);
  EXPECT_EQ(stepped.grid_value(2), Setting(0.3));
}

TEST(SweepSearch, RandomDrawsAreIndependentAndFollowTheSeed) {
  const auto sweep = read("method: random\nparameters: {a: {min: 0, max: 1}, b: {min: 0.0, max: 1.0}}");
  const auto no_loss = [](const Config&) { return 0; };
  std::map<std::pair<double, bool>, int> counts;
  for (const auto& result : search(sweep, 1, 1000, no_loss))
    ++counts[{real(result.trial.config, "a"), real(result.trial.config, "b") < 0.5}];
  ASSERT_EQ(counts.size(), 4);
  // Four standard deviations.
  for (const auto& [cell, count] : counts) EXPECT_NEAR(count, 250, 55);
  EXPECT_EQ(detail::suggest(sweep, 1, {}), detail::suggest(sweep, 1, {}));
  EXPECT_NE(detail::suggest(sweep, 1, {}), detail::suggest(sweep, 1 + (uint64_t{1} << 32), {}));
}

/// On how many of the seeds bayes ends lower than random, and the two medians.
std::tuple<int, double, double> compare(const std::string& text, size_t budget, int seeds,
                                        const std::function<double(const Config&)>& loss) {
  const auto bayes = read("method: bayes\n" + text);
  const auto random = read("method: random\n" + text);
  std::vector<double> ours;
  std::vector<double> theirs;
  int wins = 0;
  for (int seed = 0; seed < seeds; ++seed) {
    ours.push_back(lowest_cost(bayes, search(bayes, seed, budget, loss)));
    theirs.push_back(lowest_cost(random, search(random, seed, budget, loss)));
    wins += ours.back() < theirs.back() ? 1 : 0;
  }
  std::ranges::sort(ours);
  std::ranges::sort(theirs);
  testing::Test::RecordProperty(
      "result", detail::concat(wins, " wins; medians ", ours[seeds / 2], " and ", theirs[seeds / 2]));
  return {wins, ours[seeds / 2], theirs[seeds / 2]};
}

int seeds() {
  const char* count = std::getenv("LOCKSTEP_SWEEP_SEEDS");
  return count != nullptr ? std::stoi(count) : 5;
}

TEST(SweepSearch, BayesBeatsRandomOnTheBraninFunction) {
  const auto above_minimum = [](const Config& config) {
    const double x = real(config, "x");
    const double valley = real(config, "y") - 5.1 / (4 * M_PI * M_PI) * x * x + 5 / M_PI * x - 6;
    return valley * valley + 10 * (1 - 1 / (8 * M_PI)) * (std::cos(x) + 1);
  };
  const auto [wins, bayes, random] =
      compare("metric: {name: loss}\nparameters: {x: {min: -5.0, max: 10.0}, y: {min: 0.0, max: 15.0}}", 25,
              seeds(), above_minimum);
  EXPECT_GE(wins, 0.8 * seeds());
  EXPECT_LT(bayes, random / 4);
}

TEST(SweepSearch, BayesBeatsRandomWithMixedParametersFailuresAndAGoalToMaximize) {
  const auto score = [](const Config& config) {
    const double lr = real(config, "lr");
    if (lr > 0.1) return std::nan("");
    if (lr > 0.03) return -1e12;
    return -std::pow(std::log10(lr) + 3, 2) - std::pow(real(config, "batch") / 64 - 1, 2) -
           (config.at("optimizer") == Setting("b") ? 0 : 1);
  };
  const auto [wins, bayes, random] = compare(
      "metric: {name: loss, goal: maximize}\nparameters:\n  lr: {distribution: log_uniform_values, min: "
      "1e-6, max: 1}\n"
      "  batch: {distribution: q_uniform, min: 8, max: 256, q: 8}\n  optimizer: {values: [a, b, c]}\n",
      25, seeds(), score);
  EXPECT_GE(wins, 0.8 * seeds());
  EXPECT_LT(bayes, random / 4);
}

TEST(SweepSearch, BayesRepeatsNothingWhileThereIsMoreToTry) {
  const auto sweep =
      read("method: bayes\nmetric: {name: loss}\nparameters: {a: {values: [1, 4, 2]}, b: {min: 0, max: 2}}");
  for (const double loss : {1.0, 1e308, std::nan("")}) {
    const History history = search(
        sweep, 0, 11, [&](const Config& config) { return loss == 1 ? 1 : loss * (real(config, "b") - 1); });
    ASSERT_EQ(history.size(), 11);
    std::set<Config> distinct;
    for (int i = 0; i < 9; ++i) distinct.insert(history[i].trial.config);
    EXPECT_EQ(distinct.size(), 9);
  }
}

TEST(SweepSearch, BayesUsesALongHistory) {
  const std::string text = "metric: {name: loss}\nparameters: {x: {min: 0.0, max: 1.0}}";
  History history = search(read("method: random\n" + text), 0, 300,
                           [](const Config& config) { return std::pow(real(config, "x") - 0.3, 2); });
  EXPECT_NEAR(real(*detail::suggest(read("method: bayes\n" + text), 0, history), "x"), 0.3, 0.05);
}

}  // namespace
}  // namespace lockstep::test
