#include "emulator/emulator.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

TEST(MetricOnAGpu, AddingNeverWaitsForTheDevice) {
  const Tensor loss = full({}, 2.0, {.device = Device::cuda()});
  training::Metric metric{dist::ProcessGroup()};
  const int64_t waits = emulator::counters().host_waits;
  metric.add(loss);
  metric.add(loss, 3);
  metric.add(loss, loss);
  metric.add(tensor(2.0), loss);
  metric.add(2);
  metric.add(tensor({2, 2}));
  EXPECT_EQ(emulator::counters().host_waits, waits);
  EXPECT_EQ(metric.compute(), 2);
  EXPECT_EQ(metric.count(), 11);
}

}  // namespace
}  // namespace lockstep::test
