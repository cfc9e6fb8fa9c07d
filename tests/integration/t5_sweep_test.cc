// The sample's trials, many in one process.

#include <array>
#include <fstream>

#include "support/ranks.h"
#include "support/support.h"
#include "sweep/trial.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
using training::Trial;

sweep::Job tiny_job(int64_t pairs) {
  sweep::Job job = {.pairs = {{"a", "x"}, {"bb", "y"}, {"c", "zz"}, {"d", "w"}, {"e", "v"}},
                    .device = device()};
  job.pairs.resize(pairs);
  job.settings = {.steps = 1, .batch_size = 2};
  job.model.architecture = {.vocab_size = 384,
                            .d_model = 8,
                            .d_kv = 4,
                            .d_ff = 8,
                            .num_layers = 1,
                            .num_decoder_layers = 1,
                            .num_heads = 1};
  return job;
}

std::pair<int64_t, int64_t> bytes_on_both_sides() {
  return {memory_stats().live_bytes, memory_stats(device()).live_bytes};
}

/// The results by trial. After each, the memory must be as it was before the sweep.
std::map<int64_t, training::TrialResult> run(const std::string& name, const std::string& parameters,
                                             const sweep::Job& job, const dist::ProcessGroup& group) {
  const fs::path config = fs::path(shared_folder()) / (name + ".yaml");
  if (group.rank() == 0)
    std::ofstream(config) << "method: grid\nrun_cap: 20\nparameters: {" << parameters << "}";
  const auto start = bytes_on_both_sides();
  const auto function = [&](const Trial& trial, const dist::ProcessGroup& ranks) {
    EXPECT_EQ(bytes_on_both_sides(), start) << "before trial " << trial.number;
    return sweep::run_trial(job, trial, ranks);
  };
  std::map<int64_t, training::TrialResult> results;
  for (const auto& result : training::run_sweep(config, fs::path(shared_folder()) / name, function,
                                                {.metrics = {"loss"}, .group = group, .file = nullptr})) {
    results[result.trial.number] = result;
  }
  EXPECT_EQ(bytes_on_both_sides(), start);
  return results;
}

void alternate_precisions(int world_size, int64_t pairs) {
  on_ranks(world_size, [&](const dist::ProcessGroup& group) {
    const sweep::Job job = tiny_job(pairs);
    // Trials do not read "a", so every sixth has the same settings, after other trials each time.
    const auto results =
        run("many",
            "a: {min: 1, max: 4}, lr: {value: 0.01}, optimizer: {values: [adafactor, adamw]}, "
            "precision: {values: [fp32, bf16, fp16]}",
            job, group);
    ASSERT_EQ(results.size(), 20);
    for (const auto& [number, result] : results) {
      ASSERT_EQ(result.error, "") << "trial " << number;
      EXPECT_EQ(result.trial.get<std::string>("precision"), (std::array{"fp32", "bf16", "fp16"}[number % 3]));
      EXPECT_EQ(result.metrics, results.at(number % 6).metrics) << "trial " << number;
      EXPECT_GT(fs::file_size(result.trial.folder / "metrics.jsonl"), 0);
    }
    // Each precision and optimizer took effect.
    for (int i = 1; i < 4; ++i) EXPECT_NE(results.at(i).metrics.at("loss"), results.at(0).metrics.at("loss"));
    const auto alone = run("alone", "lr: {value: 0.01}, precision: {value: fp16}", job, group);
    EXPECT_EQ(alone.at(0).metrics, results.at(17).metrics);
  });
}

TEST(T5Sweep, TwentyTrialsOnOneRankLeaveNothingBehind) { alternate_precisions(1, 5); }
TEST(T5Sweep, TwentyTrialsOnTwoRanksLeaveNothingBehind) { alternate_precisions(2, 5); }
TEST(T5Sweep, TwentyTrialsWithOneSampleOnOneRankLeaveNothingBehind) { alternate_precisions(1, 1); }
TEST(T5Sweep, TwentyTrialsWithOneSampleOnTwoRanksLeaveNothingBehind) { alternate_precisions(2, 1); }

TEST(T5Sweep, FailedTrialsLeaveNothingBehind) {
  on_ranks(2, [](const dist::ProcessGroup& group) {
    const sweep::Job job = tiny_job(5);
    const auto results =
        run("mixed", "lr: {values: [-1, 1e38, 0.01]}, precision: {values: [fp64, fp32]}, steps: {value: 2}",
            job, group);
    ASSERT_EQ(results.size(), 6);
    for (int i = 0; i < 5; ++i) EXPECT_NE(results.at(i).error, "") << "trial " << i;
    EXPECT_EQ(results.at(5).metrics,
              run("alone", "lr: {value: 0.01}, steps: {value: 2}", job, group).at(0).metrics);
  });
}

}  // namespace
}  // namespace lockstep::test
