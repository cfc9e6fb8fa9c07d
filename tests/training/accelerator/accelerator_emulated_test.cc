// What the accelerator asks of the driver, which only the emulator can count.
#include "emulator/emulator.h"
#include "training/accelerator/accelerator_test.h"

namespace lockstep::test {
namespace {

TEST(AcceleratorCounters, AStepThatLogsDeviceTensorsNeverWaitsForRecentWork) {
  if (is_switched_on("LOCKSTEP_NO_MEMORY_CACHE")) GTEST_SKIP() << "needs the memory cache";
  Descent run({.precision = F16, .device = Device::cuda()});
  Notebook notebook;
  run.accelerator.prepare("notebook", notebook);
  const Tensor gradient = ones({1}, {.device = Device::cuda()});
  std::vector<int64_t> enqueued;
  for (int step = 0; step < 20; ++step) {
    enqueued.push_back(emulator::counters().enqueued);
    run.accelerator.backward((run.model.w * gradient).sum());
    run.accelerator.step(run.optimizer);
    run.accelerator.log({{"w", run.model.w}, {"scale", run.accelerator.loss_scale()}});
    if (step >= 8) {
      EXPECT_LE(emulator::counters().newest_awaited, enqueued[step - 7]);
    }
  }
  EXPECT_GE(notebook.lines.size(), 2 * 10);
  run.accelerator.end_training();
  ASSERT_EQ(notebook.lines.size(), 2 * 20);
  EXPECT_EQ(notebook.lines[1], "1 w=-1");
  EXPECT_EQ(notebook.lines.back(), "20 w=-20");
}

TEST(AcceleratorCounters, ReportsLogCallsThatEndTrainingWouldHaveWritten) {
  testing::internal::CaptureStderr();
  {
    Descent run({.device = Device::cuda()});
    Notebook notebook;
    run.accelerator.prepare("notebook", notebook);
    run.accelerator.log({{"w", run.model.w}});
  }
  EXPECT_NE(testing::internal::GetCapturedStderr().find("end_training"), std::string::npos);
}

}  // namespace
}  // namespace lockstep::test
