#include <algorithm>
#include <fstream>

#include <nlohmann/json.hpp>

#include <lockstep/dist/transport/group.h>

#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
using dist::ProcessGroup;
using training::Trial;
using training::TrialMetrics;
using Results = std::vector<training::TrialResult>;

constexpr const char* kGrid =
    "method: grid\nmetric: {name: loss}\nparameters: {x: {values: [3, 1, 4, 2, 5]}}\n";
constexpr const char* kBayes =
    "method: bayes\nmetric: {name: loss}\nrun_cap: 9\nparameters:\n  x: {min: 0.0, max: 1.0}\n"
    "  kind: {values: [a, 1, 1.5, true]}\n";

fs::path out(const std::string& name = "out") { return fs::path(shared_folder()) / name; }

std::string contents(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

TrialMetrics loss_is_x(const Trial& trial, const ProcessGroup& /*group*/) {
  return {{"loss", trial.get<double>("x")}};
}

/// Only rank 0 has the configuration.
Results sweep(const std::string& text, const training::TrialFunction& function,
              training::SweepOptions options = {}, const std::string& name = "out") {
  if (!options.group) options.group = ProcessGroup();
  if (options.file == stdout) options.file = nullptr;
  const fs::path path = out("sweep" + std::to_string(options.group->rank()) + ".yaml");
  if (options.group->rank() == 0) std::ofstream(path) << text;
  return training::run_sweep(path, out(name), function, options);
}

std::vector<int64_t> numbers(const Results& results) {
  std::vector<int64_t> numbers;
  for (const auto& result : results) numbers.push_back(result.trial.number);
  return numbers;
}

std::map<int64_t, std::string> errors(const Results& results) {
  std::map<int64_t, std::string> errors;
  for (const auto& result : results) {
    if (!result.error.empty()) errors[result.trial.number] = result.error;
  }
  return errors;
}

std::vector<training::Config> configs(const Results& results) {
  std::vector<training::Config> configs(results.size());
  for (const auto& result : results) configs.at(result.trial.number) = result.trial.config;
  return configs;
}

TEST(Sweep, EndsWithARankedTableAndALinePerTrial) {
  std::FILE* file = std::fopen(out("table").c_str(), "w");
  const Results results = sweep(kGrid,
                                [](const Trial& trial, const ProcessGroup& group) {
                                  if (trial.number == 2) throw std::runtime_error("too\nbig \xFF");
                                  return loss_is_x(trial, group);
                                },
                                {.seed = 7, .file = file});
  std::fclose(file);
  EXPECT_EQ(numbers(results), (std::vector<int64_t>{1, 3, 0, 4, 2}));
  EXPECT_EQ(results[0].trial.folder, out() / "trial-0001");
  EXPECT_EQ(results[0].trial.seed, 7);
  EXPECT_TRUE(contents(out("table"))
                  .ends_with("rank  trial  loss    x\n1     1      1       1\n2     3      2       2\n"
                             "3     0      3       3\n4     4      5       5\n-     2      failed  4\n"));
  const std::string lines = contents(out() / "trials.jsonl");
  EXPECT_EQ(std::ranges::count(lines, '\n'), 5);
  EXPECT_TRUE(lines.starts_with(
      R"({"trial":0,"status":"finished","config":{"x":3},"metrics":{"loss":3.0},"seed":7,)"));
  EXPECT_NE(lines.find(R"({"trial":2,"status":"failed","config":{"x":4},"metrics":{},"error":"too\nbig )"),
            std::string::npos);
}

TEST(Sweep, AMetricThatIsMissingOrNotFiniteFailsItsTrial) {
  const Results results = sweep(kGrid, [](const Trial& trial, const ProcessGroup&) -> TrialMetrics {
    if (trial.number == 0) return {{"loss", NAN}};
    if (trial.number == 1) return {{"loss", -INFINITY}};
    if (trial.number == 2) return {{"other", 0}};
    if (trial.number == 3) throw 3;
    return {{"loss", 9}, {"other", NAN}};
  });
  EXPECT_EQ(numbers(results), (std::vector<int64_t>{4, 0, 1, 2, 3}));
  EXPECT_EQ(errors(results),
            (std::map<int64_t, std::string>{{0, "the metric 'loss' is nan"},
                                            {1, "the metric 'loss' is -inf"},
                                            {2, "the metric 'loss' was not returned"},
                                            {3, "an exception that is not a std::exception"}}));
  EXPECT_TRUE(std::isnan(results[0].metrics.at("other")));
}

TEST(Sweep, StopsAtTheCountTheCapOrTheTarget) {
  EXPECT_EQ(sweep(kBayes, loss_is_x, {.count = 3}, "a").size(), 3);
  EXPECT_EQ(sweep(kBayes, loss_is_x, {.count = 30}, "a").size(), 9);
  EXPECT_EQ(numbers(sweep("method: grid\nmetric: {name: loss, goal: maximize, target: 4}\n"
                          "parameters: {x: {values: [3, 1, 4, 5]}}",
                          loss_is_x, {}, "b")),
            (std::vector<int64_t>{2, 0, 1}));
  EXPECT_TRUE(throws([] { sweep("method: random\nparameters: {x: {value: 1}}", loss_is_x); },
                     {"never end", "run_cap"}));
  EXPECT_TRUE(throws([] { sweep(kGrid, loss_is_x, {.count = 0}); }, {"count"}));
  EXPECT_FALSE(fs::exists(out()));
}

TEST(Sweep, ListsMapsAndNullReachTheTrialAndSurviveAResume) {
  const std::string text =
      "method: grid\nparameters:\n"
      "  adam: {values: [{lr: 0.5, betas: [0.9, 1]}, {betas: [0.9, 1], lr: 0.5}]}\n"
      "  clip: {values: [null, 2]}\n  widths: {values: [[64, 32], []]}\n  words: {value: [a, '1', 'é\"']}\n";
  std::vector<std::pair<double, std::vector<int64_t>>> seen;
  const auto function = [&](const Trial& trial, const ProcessGroup& /*group*/) {
    EXPECT_EQ(trial.get<double>("adam.lr"), 0.5);
    EXPECT_EQ(trial.get<std::vector<double>>("adam.betas"), (std::vector{0.9, 1.0}));
    EXPECT_EQ(trial.get<std::string>("adam"), R"({"betas":[0.9,1],"lr":0.5})");
    EXPECT_EQ(trial.get<std::vector<std::string>>("words"), (std::vector<std::string>{"a", "1", "é\""}));
    seen.emplace_back(trial.get<double>("clip", -1), trial.get<std::vector<int64_t>>("widths"));
    return TrialMetrics();
  };
  sweep(text, function, {.count = 1});
  const Results results = sweep(text, function);
  EXPECT_TRUE(errors(results).empty());
  EXPECT_EQ(seen, (decltype(seen){{-1, {64, 32}}, {-1, {}}, {2, {64, 32}}, {2, {}}}));
  EXPECT_TRUE(
      contents(out() / "trials.jsonl")
          .starts_with(R"({"trial":0,"status":"finished","config":{"adam":{"betas":[0.9,1],"lr":0.5},)"
                       R"("clip":null,"widths":[64,32],)"));
  const Trial& first = results.at(0).trial;
  EXPECT_TRUE(throws([&] { first.get<double>("clip"); }, {"'clip'", "null"}));
  EXPECT_TRUE(throws([&] { first.get<double>("adam", 1); }, {"'adam'", "a number"}));
  EXPECT_TRUE(throws([&] { first.get<std::vector<bool>>("widths"); }, {"an item of", "64", "a boolean"}));
  EXPECT_TRUE(throws([&] { first.get<std::vector<double>>("adam.lr"); }, {"0.5", "a list"}));
}

TEST(Sweep, BayesResumesTheSameOverListsNullAndBeta) {
  const std::string deep = std::string(27, '[') + std::string(27, ']');
  const std::string text =
      "method: bayes\nmetric: {name: loss}\nrun_cap: 7\nparameters:\n  x: {distribution: beta, a: 2, b: 3}\n"
      "  shape: {values: [[1, 2.0], '[1,2.0]', null, {a: 1e-7}, " +
      deep + "]}\n";
  sweep(text, loss_is_x, {.count = 5}, "broken");
  const Results whole = sweep(text, loss_is_x);
  EXPECT_EQ(whole.size(), 7);
  EXPECT_EQ(configs(sweep(text, loss_is_x, {}, "broken")), configs(whole));
}

TEST(Sweep, HyperbandDecidesAsWandbsPackageDoesAcrossAResume) {
  if (device().is_cuda()) GTEST_SKIP() << "it uses no device, and syncs 360 trials; the CPU's run covers it";
  const char* other = std::getenv("LOCKSTEP_SWEEPS_REFERENCE");
  const auto cases = nlohmann::json::parse(
                         std::ifstream(other != nullptr ? other : LOCKSTEP_TEST_DIR "/reference/sweeps.json"))
                         .at("hyperband");
  ASSERT_GE(cases.size(), 18);
  for (const auto& reference : cases) {
    std::vector<int> stops;
    const auto function = [&](const Trial& trial, const ProcessGroup& /*group*/) {
      int reports = 0;
      bool stopped = false;
      for (const auto& value : reference["curves"][trial.number]) {
        ++reports;
        stopped = trial.report(value.is_null() ? std::nan("") : value.get<double>());
        if (stopped) break;
      }
      stops.push_back(stopped ? reports : 0);
      // W&B compares with failed trials too.
      if (trial.number % 7 == 3) throw Error("late");
      return TrialMetrics{{"loss", 0}};
    };
    fs::remove_all(out());
    sweep(reference["config"].dump(), function, {.count = 9});
    for (const auto& result : sweep(reference["config"].dump(), function)) {
      const int64_t number = result.trial.number;
      EXPECT_EQ(result.stopped, reference["stops"][number] != 0 && number % 7 != 3);
    }
    EXPECT_EQ(stops, reference["stops"].get<std::vector<int>>()) << reference["config"];
  }
}

TEST(Sweep, AllRanksStopTogetherOnRank0sReportsAndTheRecordSaysSo) {
  on_ranks(2, [](const ProcessGroup& group) {
    const std::string text = std::string(kGrid) + "early_terminate: {type: hyperband, min_iter: 2}\n";
    std::vector<int> epochs(5);
    Trial kept;
    const auto function = [&](const Trial& trial, const ProcessGroup& ranks) {
      kept = trial;
      const double x = trial.get<double>("x");
      for (int& epoch = epochs[trial.number]; epoch < 4;) {
        ++epoch;
        ranks.barrier();
        // The last trial is the worst, but never reports.
        if (x != 5 && trial.report(ranks.rank() == 0 ? x : -x)) return TrialMetrics();
      }
      return loss_is_x(trial, ranks);
    };
    std::FILE* file = group.rank() == 0 ? std::fopen(out("table").c_str(), "w") : nullptr;
    const Results results = sweep(text, function, {.group = group, .file = file});
    // At the band, 4 meets the threshold 3 of {1, 3, 4}, and 2 the threshold 2 of {1, 2, 3, 4}.
    EXPECT_EQ(epochs, (std::vector{4, 4, 2, 4, 4}));
    for (const auto& result : results) EXPECT_EQ(result.stopped, result.trial.number == 2);
    EXPECT_TRUE(throws([&] { kept.report(0); }, {"Trial::report", "ended"}));
    EXPECT_TRUE(
        throws([&] { sweep(kGrid, function, {.group = group}); }, {"different sweep", "early_terminate"}));
    if (file == nullptr) return;
    std::fclose(file);
    EXPECT_NE(contents(out("table")).find("\n4     2      4 (stopped)  4\n"), std::string::npos);
    EXPECT_NE(
        contents(out() / "trials.jsonl")
            .find(
                R"({"trial":2,"status":"stopped","config":{"x":4},"metrics":{"loss":4.0},"at_bands":[4.0],)"),
        std::string::npos);
  });
}

TEST(Sweep, WithoutEarlyTerminateNoReportStopsATrial) {
  const Results results = sweep(kGrid, [](const Trial& trial, const ProcessGroup& group) {
    for (int epoch = 0; epoch < 9; ++epoch) EXPECT_FALSE(trial.report(trial.get<double>("x")));
    return loss_is_x(trial, group);
  });
  EXPECT_TRUE(errors(results).empty());
  EXPECT_FALSE(Trial().report(1));
}

TEST(Sweep, AnAgentsTrialIsReadOnRank0AndIsTheSameOnAllRanks) {
  on_ranks(2, [](const ProcessGroup& group) {
    unsetenv("WANDB_SWEEP_PARAM_PATH");
    EXPECT_FALSE(training::wandb_agent_trial(group));
    const auto from = [&](const std::string& text) {
      if (group.rank() == 0) {
        std::ofstream(out("config.yaml")) << text;
        setenv("WANDB_SWEEP_PARAM_PATH", out("config.yaml").c_str(), 1);
      }
      return training::wandb_agent_trial(group).value();
    };
    EXPECT_EQ(from("wandb_version: 1\n\nlr:\n  value: 1.0e-05\nclip:\n  value: null\nnet:\n  value:\n"
                   "    widths:\n    - 64\n    - 32\n    act: 'on'\n")
                  .config,
              (training::Config{{"lr", 1e-5},
                                {"net", R"({"act":"on","widths":[64,32]})"},
                                {"net.act", "on"},
                                {"net.widths", "[64,32]"}}));
    EXPECT_TRUE(from("wandb_version: 1").config.empty());
    EXPECT_TRUE(throws([&] { from(kGrid); }, {"^wandb_agent_trial", "config.yaml", "wandb_version"}));
    EXPECT_TRUE(throws([&] { from("wandb_version: 1\nlr: 3"); }, {"line 2", "'lr'", "'value'"}));
  });
}

TEST(Sweep, SettingsAreReadByType) {
  const Trial trial = {
      .config = {{"n", int64_t{3}}, {"whole", 4.0}, {"half", 0.5}, {"text", "1"}, {"flag", false}}};
  EXPECT_EQ(trial.get<double>("n"), 3);
  EXPECT_EQ(trial.get<int64_t>("whole"), 4);
  EXPECT_EQ(trial.get<std::string>("text", "other"), "1");
  EXPECT_FALSE(trial.get<bool>("flag", true));
  EXPECT_EQ(trial.get<double>("absent", 2.5), 2.5);
  EXPECT_TRUE(throws([&] { trial.get<double>("absent"); }, {"'absent'"}));
  EXPECT_TRUE(throws([&] { trial.get<int64_t>("half", 1); }, {"'half'", "0.5", "whole number"}));
  EXPECT_TRUE(throws([&] { trial.get<double>("text"); }, {"the string 1"}));
  EXPECT_TRUE(throws([&] { trial.get<std::string>("flag"); }, {"quotes"}));
}

TEST(Sweep, TrialsDrawTheSameNumbersAndLeaveTheCallersGeneratorAlone) {
  const GeneratorGuard guard(Generator(5));
  const double expected = rand({}, on_device()).item();
  manual_seed(5);
  const Results results = sweep(kGrid, [](const Trial&, const ProcessGroup&) {
    const double drawn = rand({}, on_device()).item();
    manual_seed(99);
    return TrialMetrics{{"loss", drawn}};
  });
  EXPECT_EQ(results.front().metrics, results.back().metrics);
  EXPECT_EQ(rand({}, on_device()).item(), expected);
}

TEST(Sweep, AFaultOnTheDeviceFailsTheTrialThatCausedIt) {
  const Results results = sweep(kGrid, [](const Trial& trial, const ProcessGroup&) {
    const Tensor row =
        ones({5}, on_device()).index_select(0, full({1}, trial.number == 1 ? 9 : 0, on_device(DType::I64)));
    return TrialMetrics{{"loss", trial.number == 1 ? 0 : row.item()}};
  });
  EXPECT_EQ(errors(results).size(), 1);
  EXPECT_EQ(results.back().trial.number, 1);
}

TEST(Sweep, ResumesWithTheSameSuggestionsWhereverItsRecordWasCut) {
  const auto function = [](const Trial& trial, const ProcessGroup&) {
    EXPECT_TRUE(fs::is_empty(trial.folder));
    std::ofstream(trial.folder / "log") << "begun";
    if (trial.number == 1) throw Error("failed");
    return TrialMetrics{{"loss", std::pow(trial.get<double>("x") - 0.3, 2)}};
  };
  const Results whole = sweep(kBayes, function);
  const std::string lines = contents(out() / "trials.jsonl");
  const size_t seventh = lines.find(R"({"trial":6)");
  for (const auto& [kept, left] :
       std::vector<std::pair<std::string, int>>{{"", 9},
                                                {lines.substr(0, seventh - 1), 3},
                                                {lines.substr(0, seventh), 3},
                                                {lines.substr(0, seventh + 30), 3},
                                                {lines.substr(0, seventh) + std::string(50, '\0'), 3},
                                                {lines, 0}}) {
    std::ofstream(out() / "trials.jsonl") << kept;
    int calls = 0;
    const Results resumed = sweep(kBayes, [&](const Trial& trial, const ProcessGroup& group) {
      ++calls;
      return function(trial, group);
    });
    EXPECT_EQ(calls, left);
    EXPECT_EQ(configs(resumed), configs(whole));
    EXPECT_EQ(numbers(resumed), numbers(whole));
    EXPECT_EQ(std::ranges::count(contents(out() / "trials.jsonl"), '\n'), 9);
  }
}

TEST(Sweep, AFolderOfAnotherSweepIsRefusedAndKept) {
  sweep(kGrid, loss_is_x, {.count = 2, .context = {{"data", "a"}}});
  const std::string lines = contents(out() / "trials.jsonl");
  const auto refused = [](const std::string& text, const training::SweepOptions& options,
                          const std::string& part) {
    return throws([&] { sweep(text, loss_is_x, options); }, {"^run_sweep", out().string(), part});
  };
  const training::SweepOptions same = {.context = {{"data", "a"}}};
  EXPECT_TRUE(refused(kBayes, same, "method"));
  EXPECT_TRUE(
      refused("method: grid\nmetric: {name: loss}\nparameters: {x: {values: [3, 1]}}", same, "parameter x"));
  EXPECT_TRUE(refused(kGrid, {.seed = 1, .context = same.context}, "seed"));
  EXPECT_TRUE(refused(kGrid, {}, "data"));
  std::ofstream(out() / "trials.jsonl") << "damaged\n" << lines;
  EXPECT_TRUE(refused(kGrid, same, "line 1"));
  std::ofstream(out() / "trials.jsonl") << lines;
  fs::rename(out() / "sweep-info.json", out("moved"));
  EXPECT_TRUE(refused(kGrid, same, "no sweep-info.json"));
  fs::rename(out("moved"), out() / "sweep-info.json");
  EXPECT_EQ(contents(out() / "trials.jsonl"), lines);
  EXPECT_EQ(sweep(std::string("# the same\nrun_cap: 4\nname: new\n") + kGrid, loss_is_x, same).size(), 4);
}

TEST(Sweep, TwoSweepsCannotShareAFolder) {
  const Results results =
      sweep(kGrid, [](const Trial&, const ProcessGroup&) { return sweep(kGrid, loss_is_x)[0].metrics; },
            {.count = 1});
  EXPECT_NE(results[0].error.find("another sweep is running"), std::string::npos);
}

TEST(Sweep, EveryRankGetsTheSettingsTheResultsAndTheErrors) {
  on_ranks(2, [](const ProcessGroup& group) {
    const Results results =
        sweep(kBayes,
              [](const Trial& trial, const ProcessGroup& ranks) {
                const auto x = ranks.all_gather(tensor(std::vector{trial.get<double>("x")}));
                EXPECT_TRUE(identical(x[0], x[1]));
                return TrialMetrics{{"loss", ranks.rank() == 0 ? trial.get<double>("x") : NAN}};
              },
              {.group = group});
    ASSERT_EQ(results.size(), 9);
    for (const auto& result : results) EXPECT_EQ(result.metrics.at("loss"), result.trial.get<double>("x"));
    EXPECT_TRUE(throws([&] { sweep(std::string(kGrid) + "early_terminate: 1", loss_is_x, {.group = group}); },
                       {"'early_terminate'"}));
    EXPECT_TRUE(throws([&] { sweep(kGrid, loss_is_x, {.group = group}); }, {"different sweep"}));
  });
}

TEST(Sweep, GoesOnWhenOneRankOrAllThrow) {
  on_ranks(3, [](const ProcessGroup& group) {
    const Results results = sweep(kGrid,
                                  [](const Trial& trial, const ProcessGroup& ranks) {
                                    if (trial.number == 0 || (trial.number == 1 && ranks.rank() == 2))
                                      throw Error("early");
                                    nn::Linear model(2, 1);
                                    model.to(device());
                                    const dist::DataParallel parallel(model, ranks);
                                    optim::SGD optimizer(model.parameters(), {.lr = 0.1});
                                    for (int step = 0; step < 3; ++step) {
                                      if (trial.number == 2 && step == 1 && ranks.rank() == 0)
                                        throw Error("midway");
                                      model(ones({1, 2}, on_device())).sum().backward({.sync = true});
                                      optimizer.step();
                                    }
                                    if (trial.number == 3 && ranks.rank() == 1) throw Error("late");
                                    return loss_is_x(trial, ranks);
                                  },
                                  {.group = group});
    EXPECT_EQ(errors(results),
              (std::map<int64_t, std::string>{
                  {0, "early"}, {1, "rank 2: early"}, {2, "rank 0: midway"}, {3, "rank 1: late"}}));
    EXPECT_EQ(results[0].metrics.at("loss"), 5);
  });
}

TrialMetrics break_group_in_trial_1(const Trial& trial, const ProcessGroup& group) {
  // A rank gives up only within a collective, which all have entered, so none is still receiving the trial.
  group.barrier();
  if (trial.number == 1 && group.rank() == 1) {
    group.impl().abandon("it ran out of memory");
    throw OutOfMemoryError("out of memory");
  }
  group.barrier();
  return loss_is_x(trial, group);
}

TEST(Sweep, ABrokenGroupOfItsOwnIsReplaced) {
  on_ranks(2, [](const ProcessGroup& group) {
    if (group.rank() == 0) std::ofstream(out("sweep.yaml")) << kGrid;
    const Results results =
        training::run_sweep(out("sweep.yaml"), out(), break_group_in_trial_1, {.file = nullptr});
    EXPECT_EQ(results.size(), 5);
    EXPECT_EQ(errors(results), (std::map<int64_t, std::string>{{1, "rank 1: out of memory"}}));
  });
}

TEST(Sweep, ABrokenGroupOfTheCallersEndsItAndTheTrialRunsAgainLater) {
  on_ranks(2, [](const ProcessGroup& group) {
    EXPECT_THROW(sweep(kGrid, break_group_in_trial_1, {.group = dist::init_process_group()}),
                 dist::CommunicationError);
    const Results results = sweep(kGrid, loss_is_x, {.group = group});
    EXPECT_EQ(results.size(), 5);
    EXPECT_TRUE(errors(results).empty());
  });
}

}  // namespace
}  // namespace lockstep::test
