// The accelerator within a CudaGraph.
#include "core/capture/cuda_graph_test.h"
#include "training/accelerator/accelerator_test.h"

namespace lockstep::test {
namespace {

/// Each input is the gradient of one micro-batch.
CudaGraph windows_of(Descent& run) {
  return {device(), [&run](const Tensors& gradients) {
            for (In gradient : gradients) {
              run.accelerator.backward((run.model.w * gradient).sum());
              if (run.accelerator.sync_gradients()) run.accelerator.step(run.optimizer);
            }
            return Tensors();
          }};
}

TEST(AcceleratorInAGraph, CountsReplayedStepsForLogsAndCheckpoints) {
  Descent run({.precision = F16, .accumulation_steps = 2, .scaler = {.init_scale = 8}});
  Notebook notebook;
  run.accelerator.prepare("notebook", notebook);
  CudaGraph graph = windows_of(run);
  const auto train = [&](int calls) {
    for (int i = 0; i < calls; ++i) graph({vec({1}), vec({3}), vec({4}), vec({6})});
  };
  train(3);
  run.accelerator.log({{"w", run.model.w}});
  train(5);
  EXPECT_EQ(notebook.lines, std::vector<std::string>{"6 w=-21"});
  run.accelerator.save_state(shared_folder());
  train(1);
  EXPECT_EQ(graph.replays(), on_a_gpu(7));

  run.accelerator.load_state(shared_folder());
  EXPECT_EQ(run.accelerator.steps(), 16);
  train(3);
  int64_t more = 0;
  run.accelerator.prepare("more", more);
  train(3);
  EXPECT_EQ(graph.replays(), on_a_gpu(9));
  EXPECT_EQ(run.accelerator.steps(), 28);
  EXPECT_EQ(run.optimizer.applied_steps(), 28);
  EXPECT_EQ(run.w(), -7 * 14);
}

TEST(AcceleratorInAGraph, RefusesHalfAWindowAndHostWork) {
  if (device().is_cpu()) GTEST_SKIP() << "the CPU captures nothing";
  Descent run({.accumulation_steps = 3});
  CudaGraph half = windows_of(run);
  half({vec({1})});
  EXPECT_TRUE(throws([&] { half({vec({2})}); }, {"^CudaGraph", "mid-window"}));
  run.step(6);
  EXPECT_EQ(run.w(), -3);

  const std::map<std::string, std::function<void()>> refused{
      {"log", [&] { run.accelerator.log({{"x", 1}}); }},
      {"steps", [&] { run.accelerator.steps(); }},
      {"save_state", [&] { run.accelerator.save_state(shared_folder()); }}};
  for (const auto& entry : refused) {
    CudaGraph graph(device(), [&](const Tensors& /*inputs*/) { return entry.second(), Tensors(); });
    graph();
    EXPECT_TRUE(throws([&] { graph(); }, {"^" + entry.first + ":", "CudaGraph"}));
  }
}

TEST(AcceleratorInAGraph, RefusesSeveralRanks) {
  if (device().is_cpu()) GTEST_SKIP() << "the CPU captures nothing";
  on_ranks(2, [](const dist::ProcessGroup& group) {
    Descent run({.group = group});
    CudaGraph graph = windows_of(run);
    graph({vec({1})});
    EXPECT_TRUE(throws([&] { graph({vec({1})}); }, {"^backward", "several ranks"}));
    run.step(2);
    EXPECT_EQ(run.w(), -3);
  });
}

}  // namespace
}  // namespace lockstep::test
