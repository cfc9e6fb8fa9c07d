#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

using dist::ProcessGroup;
using training::Metric;

Metric local() { return Metric(ProcessGroup()); }

TEST(Metric, WeighsEachMeanByItsCount) {
  Metric metric = local();
  metric.add(4, 1);
  metric.add(vec({0}, F16), 3);
  EXPECT_EQ(metric.compute(), 1);
  metric.add(vec({3}), vec({2}, I64));
  metric.add(7, vec({2}, I32).sum());
  metric.add(tensor(3.0));
  metric.add(3);
  EXPECT_EQ(metric.compute(), 3);
  EXPECT_EQ(metric.count(), 10);
}

TEST(Metric, WithoutACountEachElementIsAnItem) {
  Metric metric = local();
  metric.add(vec({1, 2, 3}) == vec({1, 0, 0}));
  metric.add(zeros({0, 3}, on_device()));
  metric.add(counting({2, 1}) > 5);
  EXPECT_EQ(metric.compute(), 0.2);
}

TEST(Metric, SumsInDoublePrecision) {
  Metric metric = local();
  metric.add(vec({60000, 60000}, F16));
  metric.add(vec({0x1p30, 1}));
  EXPECT_EQ(metric.compute(), (120001 + 0x1p30) / 4);
  metric.reset();
  metric.add(0.1, vec({1}));
  EXPECT_EQ(metric.compute(), 0.1);
}

TEST(Metric, ACountOfZeroAddsNothingEvenNan) {
  Metric metric = local();
  metric.add(2);
  metric.add(kNan, 0);
  metric.add(vec({kNan}), 0);
  metric.add(vec({kInf}), vec({0}));
  metric.add(kNan, vec({0}, I64));
  EXPECT_EQ(metric.compute(), 2);
  metric.add(vec({kNan}), 1);
  EXPECT_TRUE(std::isnan(metric.compute()));
}

TEST(Metric, IsNanWithoutItemsAndACopyIsIndependent) {
  Metric metric = local();
  metric.add(vec({5}));
  const Metric copy = metric;
  metric.add(vec({1}));
  metric.reset();
  EXPECT_TRUE(std::isnan(metric.compute()));
  EXPECT_EQ(metric.count(), 0);
  EXPECT_EQ(copy.compute(), 5);
}

TEST(Metric, AHundredLossesKeepMemoryFlat) {
  const Tensor weight = ones({1000}, on_device()).requires_grad_();
  Metric metric = local();
  const auto add_loss = [&] {
    metric.add(square(weight * 2).mean(), 3);
    metric.add(square(weight * 2).mean());
  };
  add_loss();
  const int64_t live = memory_stats(device()).live_bytes;
  for (int i = 1; i < 100; ++i) add_loss();
  EXPECT_EQ(memory_stats(device()).live_bytes, live);
  EXPECT_EQ(metric.compute(), 4);
}

TEST(Metric, RefusesWhatIsNotAMeanAndACount) {
  Metric metric = local();
  EXPECT_TRUE(throws([&] { metric.add(Tensor()); }, {"undefined"}));
  EXPECT_TRUE(throws([&] { metric.add(vec({1, 2}), 2); }, {"[2]", "leave out the count"}));
  EXPECT_TRUE(throws([&] { metric.add(1, -1); }, {"count", "-1"}));
  EXPECT_TRUE(throws([&] { metric.add(1, kInf); }, {"count", "inf"}));
  metric.add(1, 5);
  // On a GPU, the error waits for the read.
  const auto add_and_read = [&] {
    metric.add(1, vec({-1}));
    metric.compute();
  };
  EXPECT_TRUE(throws(add_and_read, {"count"}));
}

TEST(Metric, RefusesADamagedStateAndKeepsItsOwn) {
  Metric metric = local();
  metric.add(3);
  EXPECT_TRUE(throws([&] { metric.load_state_dict({}); }, {"missing: totals"}));
  EXPECT_TRUE(throws([&] { metric.load_state_dict({{"totals", zeros({2})}}); }, {"[2]"}));
  EXPECT_TRUE(throws([&] { metric.load_state_dict({{"totals", tensor({{1, -1}})}}); }, {"-1"}));
  EXPECT_EQ(metric.compute(), 3);
}

TEST(Metric, FiveSamplesOnTwoRanksWithOneCorrectGiveOneFifth) {
  on_ranks(2, [](const ProcessGroup& group) {
    data::DataLoader loader(data::TensorDataset({arange(5)}), {.batch_size = 2});
    loader.shard(group);
    loader.to(device());
    Metric by_element(group);
    Metric by_mean(group);
    for (const data::Batch& batch : loader) {
      by_element.add(batch[0] == 4);
      by_mean.add((batch[0] == 4).to(F32).mean(), batch.size());
    }
    EXPECT_EQ(by_element.compute(), 0.2);
    EXPECT_EQ(by_mean.compute(), 0.2);
    EXPECT_EQ(by_mean.count(), 5);
  });
}

TEST(Metric, OneRanksStateRestoresAllRanksAtAnyWorldSize) {
  on_ranks(2, [](const ProcessGroup& group) {
    Metric unbroken(group);
    group.rank() == 0 ? unbroken.add(vec({4}), 1) : unbroken.add(0, 3);
    const StateDict state = unbroken.state_dict();
    EXPECT_TRUE(equals(state.at("totals"), {4, 1, 0, 3}));

    Metric resumed(group);
    resumed.add(100);
    resumed.load_state_dict(state);
    EXPECT_EQ(resumed.compute(), 1);
    for (Metric* metric : {&unbroken, &resumed}) metric->add(vec({0.1}, F64), 3);
    EXPECT_TRUE(identical(resumed.state_dict(), unbroken.state_dict()));

    Metric alone = local();
    alone.load_state_dict(state);
    EXPECT_EQ(alone.compute(), 1);
    resumed.load_state_dict(alone.state_dict());
    EXPECT_EQ(resumed.compute(), 1);
    EXPECT_EQ(resumed.count(), 4);
  });
}

}  // namespace
}  // namespace lockstep::test
