// What a graph asks of the driver, and what happens when the driver refuses.
#include "core/capture/cuda_graph_test.h"
#include "emulator/emulator.h"

namespace lockstep::test {
namespace {

class EmulatedCudaGraph : public testing::Test {
  void SetUp() override {
    if (device().is_cpu()) GTEST_SKIP() << "the CPU captures nothing";
  }
};

TEST_F(EmulatedCudaGraph, AReplayIsOneGraphLaunchAndACopyOfEachInputAndResult) {
  if (is_switched_on("LOCKSTEP_NO_MEMORY_CACHE")) GTEST_SKIP() << "needs the memory cache";
  Training run(true);
  run.steps(10);
  const Tensor batch = run.batch();
  const emulator::Counters before = emulator::counters();
  run.graph({batch});
  const emulator::Counters after = emulator::counters();
  EXPECT_EQ(after.graph_launches - before.graph_launches, 1);
  EXPECT_EQ(after.launches - before.launches, 2);
  EXPECT_EQ(after.copies - before.copies, 1);  // the step's status
  EXPECT_EQ(after.gemms, before.gemms);
  EXPECT_EQ(after.device_mallocs, before.device_mallocs);
  EXPECT_EQ(after.pinned_mallocs, before.pinned_mallocs);
  EXPECT_LE(after.newest_awaited, before.enqueued);
}

TEST_F(EmulatedCudaGraph, ACaptureThatTheDriverRefusesLeavesTheTrainingAsItWas) {
  EXPECT_TRUE(acts_as_eagerly(1, [](Training& run) {
    // So that the lost call is also the one that makes a parameter's moments.
    run.model.parameters()[0].requires_grad_(false);
    run.steps(1);
    run.model.parameters()[0].requires_grad_();
    const Tensor batch = run.batch();
    if (run.captured) {
      const emulator::FaultGuard faults({.graphs_need_bytes = int64_t{1} << 40});
      EXPECT_TRUE(throws<OutOfMemoryError>([&] { run.graph({batch}); },
                                           {"^CudaGraph", "none of", "cudaGraphInstantiate"}));
    }
    run.steps(3);
  }));
}

TEST_F(EmulatedCudaGraph, RunningOutOfMemoryOrUsingAnotherGpuEndsTheCaptureInOrder) {
  const auto run_out = [] { empty({int64_t{1} << 40}, on_device()); };
  const auto go_elsewhere = [] { zeros({1}, {.device = Device::cuda(device().index() + 1)}); };
  Training run(true);
  run.steps(1);
  run.in_mid_step = run_out;
  EXPECT_THROW(run.steps(1), OutOfMemoryError);
  run.in_mid_step = go_elsewhere;
  run.steps(1);
  EXPECT_TRUE(throws([&] { run.steps(1); }, {"^CudaGraph", "its function uses cuda:1"}));
  run.in_mid_step = [] {};
  run.steps(3);
  EXPECT_EQ(run.graph.replays(), 1);
  EXPECT_EQ(run.optimizer.applied_steps(), 5);
}

}  // namespace
}  // namespace lockstep::test
