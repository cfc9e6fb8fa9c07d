#include <algorithm>
#include <set>

#include <lockstep/data/loading/order.h>

#include "data/loading/datasets.h"

namespace lockstep::test {
namespace {

using data::Batch;
using data::DataLoader;
using data::Sample;
using data::TensorDataset;

static_assert(std::ranges::input_range<DataLoader>);

TEST(TensorDataset, ASampleIsOneRowOfEachTensor) {
  const TensorDataset dataset = numbered(3);
  EXPECT_EQ(dataset.size(), 3);
  EXPECT_TRUE(identical(dataset.get(2)[0], tensor(2)));
  EXPECT_TRUE(identical(dataset.get(2)[1], tensor({20.0, 21.0})));
  EXPECT_TRUE(throws([&] { dataset.get(3); }, {"index 3", "below 3"}));
  EXPECT_TRUE(throws([&] { dataset.get(-1); }, {"index -1"}));
}

TEST(TensorDataset, RefusesTensorsWithoutOneRowPerSample) {
  EXPECT_TRUE(throws([] { TensorDataset(Tensors{}); }, {"empty"}));
  EXPECT_TRUE(throws([] { TensorDataset({zeros({2}), Tensor()}); }, {"tensor 1", "undefined"}));
  EXPECT_TRUE(throws([] { TensorDataset({tensor(1)}); }, {"0-d"}));
  EXPECT_TRUE(throws([] { TensorDataset({zeros({2}), zeros({3, 4})}); }, {"[3, 4]", "[2]"}));
}

TEST(TensorDataset, IsGatheredInEveryDTypeAndLayoutOnItsOwnDevice) {
  Tensors tensors{strided(counting({5, 3})), transposed(counting({5, 3})), zeros({5, 0}, on_device())};
  for (const DType dtype : kAllTypes) tensors.push_back(counting({5, 2, 2}, dtype));
  DataLoader loader(TensorDataset(tensors), {.batch_size = 3, .shuffle = true});
  for (const Batch& batch : loader) {
    for (size_t k = 0; k < tensors.size(); ++k) {
      Tensors rows;
      for (const int64_t index : batch.indices) rows.push_back(tensors[k][index]);
      EXPECT_TRUE(identical(batch[k], stack(rows))) << k;
      EXPECT_EQ(batch[k].device(), device());
    }
  }
}

TEST(TensorDataset, ADerivedClassKeepsItsOwnGet) {
  struct Negated : TensorDataset {
    using TensorDataset::TensorDataset;
    Sample get(int64_t index) const override { return {-TensorDataset::get(index)[0]}; }
  };
  EXPECT_TRUE(equals(DataLoader(Negated({arange(3)}), {.batch_size = 3}).next()[0], {0, -1, -2}));
}

TEST(DataLoader, YieldsBatchesInOrderWithAShortLastOne) {
  DataLoader loader(numbered(5), {.batch_size = 2});
  loader.to(device());
  EXPECT_EQ(loader.size(), 3);
  std::vector<Batch> batches;
  for (const Batch& batch : loader) batches.push_back(batch);
  ASSERT_EQ(batches.size(), 3);
  EXPECT_TRUE(identical(batches[1][1], tensor({{20.0, 21.0}, {30.0, 31.0}})));
  EXPECT_EQ(batches[1][1].device(), device());
  EXPECT_EQ(batches[2].indices, Indices{4});
  EXPECT_EQ(loader.epoch(), 1);
  EXPECT_TRUE(throws([&] { batches[0][2]; }, {"no tensor 2", "has 2"}));
}

TEST(DataLoader, DropLastLeavesOutAShortBatchAndRefusesToLeaveNone) {
  DataLoader loader(numbered(5), {.batch_size = 2, .drop_last = true});
  EXPECT_EQ(loader.size(), 2);
  EXPECT_EQ(one_loop(loader), range(0, 4));
  EXPECT_EQ(one_loop(loader), range(0, 4));
  EXPECT_TRUE(throws([] { DataLoader(numbered(1), {.batch_size = 2, .drop_last = true}); }, {"drop_last"}));
}

TEST(DataLoader, RefusesBadOptions) {
  EXPECT_TRUE(throws([] { DataLoader(numbered(2), {.batch_size = 0}); }, {"batch_size", "0"}));
  EXPECT_TRUE(throws([] { DataLoader(numbered(2), {.num_workers = -1}); }, {"num_workers", "-1"}));
  EXPECT_TRUE(throws([] { DataLoader(numbered(2), {.prefetch_factor = 0}); }, {"prefetch_factor"}));
  EXPECT_TRUE(throws([] { const DataLoader loader(numbered(0)); }, {"0 samples"}));
  EXPECT_TRUE(throws([] { const DataLoader loader(nullptr); }, {"null"}));
}

TEST(DataLoader, ShufflesEverySampleOnceAndEachEpochAndSeedDifferently) {
  for (const int64_t size : {1, 2, 63, 64, 65, 257}) {
    DataLoader loader(numbered(size), {.batch_size = 32, .shuffle = true});
    DataLoader other(numbered(size), {.batch_size = 32, .shuffle = true, .seed = 1});
    const std::set<Indices> orders{one_loop(loader), one_loop(loader), one_loop(other), range(0, size)};
    if (size > 2) {
      EXPECT_EQ(orders.size(), 4);
    }
    for (Indices order : orders) {
      std::ranges::sort(order);
      EXPECT_EQ(order, range(0, size));
    }
  }
}

// Checkpoints rely on it. The values come from the definition in docs/data.md, worked out in Python.
TEST(DataLoader, TheShuffledOrderIsFixedForGood) {
  DataLoader loader(numbered(10), {.batch_size = 3, .shuffle = true, .seed = 7});
  EXPECT_EQ(one_loop(loader), (Indices{3, 5, 4, 7, 0, 8, 1, 2, 9, 6}));
  EXPECT_EQ(one_loop(loader), (Indices{2, 4, 7, 6, 5, 1, 9, 8, 0, 3}));
  DataLoader huge(Computed(INT64_MAX, just_index), {.batch_size = 2, .shuffle = true, .seed = 7});
  EXPECT_EQ(huge.next().indices, (Indices{8769980825472141936, 6132690044792379464}));
  EXPECT_EQ(huge.size(), int64_t{1} << 62);
}

TEST(DataLoader, EveryOrderOfFourSamplesIsAboutAsLikely) {
  const detail::DataOrder order{.size = 4, .batch_size = 4, .shuffle = true};
  std::map<Indices, int> counts;
  for (int64_t epoch = 0; epoch < 24 * 50; ++epoch) ++counts[order.indices({.epoch = epoch})];
  ASSERT_EQ(counts.size(), 24);
  double chi_squared = 0;
  for (const auto& [indices, count] : counts) chi_squared += (count - 50) * (count - 50) / 50.0;
  EXPECT_LT(chi_squared, 49.7);  // the 99.9% point for 23 degrees of freedom
}

TEST(DataLoader, AHugeBatchSizeGivesOneBatch) {
  DataLoader loader(numbered(3), {.batch_size = INT64_MAX, .num_workers = 1});
  EXPECT_EQ(loader.size(), 1);
  EXPECT_EQ(one_loop(loader), range(0, 3));
}

TEST(DataLoader, CollatesRaggedSamplesWithAFunction) {
  const Computed ragged(3, [](int64_t index) { return Sample{ones({index + 1})}; });
  const auto pad = [](const std::vector<Sample>& samples) {
    const Tensor padded = zeros({std::ssize(samples), samples.back()[0].size(0)});
    for (int64_t i = 0; i < padded.size(0); ++i) padded[i].slice(0, 0, i + 1).copy_(samples[i][0]);
    return Tensors{padded};
  };
  EXPECT_TRUE(equals(DataLoader(ragged, {.batch_size = 2, .collate_fn = pad}).next()[0], {1, 0, 1, 1}));
  EXPECT_TRUE(
      throws([&] { DataLoader(ragged, {.batch_size = 2}).next(); }, {"[2] in sample 1", "collate_fn"}));
}

TEST(DataLoader, NamesSamplesThatCannotBeStacked) {
  const auto with_second = [](const Sample& second) {
    DataLoader(Computed(2, [&](int64_t i) { return i == 0 ? just_index(0) : second; }), {.batch_size = 2})
        .next();
  };
  EXPECT_TRUE(throws([&] { with_second({}); }, {"sample 1 has 0 tensors"}));
  EXPECT_TRUE(throws([&] { with_second({Tensor()}); }, {"sample 1 is undefined"}));
  EXPECT_TRUE(throws([&] { with_second({tensor(1.0)}); }, {"f32", "i64"}));
  const auto one_row = [](const std::vector<Sample>& /*samples*/) { return Tensors{zeros({1, 4})}; };
  EXPECT_TRUE(throws([&] { DataLoader(numbered(2), {.batch_size = 2, .collate_fn = one_row}).next(); },
                     {"[1, 4]", "one row per sample"}));
}

TEST(DataLoader, NextRunsOnThroughTheEpochs) {
  for (const int workers : {0, 2}) {
    DataLoader looped(numbered(5), {.batch_size = 2, .shuffle = true});
    DataLoader endless(numbered(5), {.batch_size = 2, .shuffle = true, .num_workers = workers});
    for (int epoch = 0; epoch < 3; ++epoch) {
      for (const Batch& batch : looped) EXPECT_EQ(endless.next().indices, batch.indices);
    }
    endless.next();
    EXPECT_EQ(one_loop(endless).size(), 3);
    EXPECT_EQ(endless.epoch(), 4);
  }
}

TEST(DataLoader, OnlyALoopThatStandsOnTheLastBatchEndsAWindow) {
  DataLoader loader(numbered(3), {.batch_size = 2});
  std::vector<bool> last;
  for ([[maybe_unused]] const Batch& batch : loader) last.push_back(detail::is_on_last_batch(loader));
  EXPECT_EQ(last, (std::vector{false, true}));
  EXPECT_FALSE(detail::is_on_last_batch(loader));
  for (int i = 0; i < 2; ++i) loader.next();
  EXPECT_FALSE(detail::is_on_last_batch(loader));
  loader.next();
  EXPECT_EQ(loader.begin()->indices, Indices{2});
  EXPECT_FALSE(detail::is_on_last_batch(loader));
}

TEST(DataLoader, ALoopAfterABreakGoesOnFromThere) {
  for (const int workers : {0, 2}) {
    DataLoader loader(numbered(9), {.batch_size = 2, .num_workers = workers});
    for (const Batch& batch : loader) {
      if (batch.indices[0] == 2) break;
    }
    EXPECT_EQ(one_loop(loader), range(4, 9));
    EXPECT_EQ(one_loop(loader), range(0, 9));
  }
}

TEST(DataLoader, RefusesTwoLoopsAtOnceAndAnIteratorAtItsEnd) {
  DataLoader loader(numbered(2));
  auto outer = loader.begin();
  loader.next();
  EXPECT_TRUE(throws([&] { ++outer; }, {"another loop or next()"}));
  auto ended = loader.begin();
  EXPECT_TRUE(ended == loader.end());
  EXPECT_TRUE(throws([&] { *ended; }, {"end of its epoch"}));
  EXPECT_TRUE(throws([&] { ++ended; }, {"end of its epoch"}));
}

TEST(DataLoader, RefusesADataSetThatChangesItsSize) {
  const auto dataset = std::make_shared<Computed>(3, just_index);
  DataLoader loader(dataset);
  *dataset = Computed(2, just_index);
  EXPECT_TRUE(throws([&] { loader.next(); }, {"from 3 to 2"}));
}

TEST(DataLoader, ResumesAfterAnyBatchWithTheSameBitsAsTheUnbrokenRun) {
  const auto make = [](int workers) {
    const Computed noisy(5, [](int64_t index) { return Sample{randn({2}) + index}; });
    return DataLoader(noisy, {.batch_size = 2, .shuffle = true, .num_workers = workers, .seed = 3});
  };
  std::vector<StateDict> states;
  std::vector<std::pair<int64_t, Values>> unbroken;
  for (DataLoader loader = make(2); loader.epoch() < 2;) {
    for (const Batch& batch : loader) {
      unbroken.emplace_back(loader.epoch(), values(batch[0]));
      states.push_back(loader.state_dict());
    }
  }
  ASSERT_EQ(states.size(), 6);
  for (int saved = 0; saved < 6; ++saved) {
    DataLoader loader = make(saved % 2);
    loader.next();  // what it has prefetched must be dropped
    loader.load_state_dict(states[saved]);
    decltype(unbroken) resumed(unbroken.begin(), unbroken.begin() + saved + 1);
    while (loader.epoch() < 2) {
      for (const Batch& batch : loader) resumed.emplace_back(loader.epoch(), values(batch[0]));
    }
    EXPECT_EQ(resumed, unbroken) << saved;
  }
}

TEST(DataLoader, ASaveOnTheLastBatchResumesIntoAnEmptyLoop) {
  DataLoader saved(numbered(2), {.batch_size = 2});
  const auto standing = saved.begin();
  DataLoader loader(numbered(2), {.batch_size = 2});
  loader.load_state_dict(saved.state_dict());
  EXPECT_EQ(loader.epoch(), 0);
  EXPECT_EQ(one_loop(loader), Indices{});
  EXPECT_EQ(loader.epoch(), 1);
  EXPECT_EQ(one_loop(loader), range(0, 2));
}

TEST(DataLoader, RefusesAStateWhosePositionWouldMeanOtherSamples) {
  DataLoader loader(numbered(4), {.seed = UINT64_MAX});
  loader.next();
  const StateDict state = loader.state_dict();
  const auto load = [&](const char* key, const Tensor& value) {
    StateDict changed = state;
    changed[key] = value;
    loader.load_state_dict(changed);
  };
  EXPECT_TRUE(throws([&] { DataLoader(numbered(5), {.seed = UINT64_MAX}).load_state_dict(state); },
                     {"size is 4", "is 5"}));
  EXPECT_TRUE(
      throws([&] { DataLoader(numbered(4)).load_state_dict(state); }, {"seed is 18446744073709551615"}));
  EXPECT_TRUE(throws([&] { load("shuffle", tensor(1)); }, {"shuffle is true"}));
  EXPECT_TRUE(throws([&] { load("position", tensor(5)); }, {"no position 5"}));
  EXPECT_TRUE(throws([&] { load("epoch", tensor(-1)); }, {"epoch -1"}));
  EXPECT_TRUE(throws([&] { load("epoch", tensor(0.5)); }, {"f32"}));
  EXPECT_TRUE(throws([&] { load("more", tensor(0)); }, {"unexpected: more"}));
  EXPECT_TRUE(identical(loader.state_dict(), state));
}

TEST(DataLoader, TakesADefaultSeedOnlyWithoutItsOwnAndNotInMidEpoch) {
  DataLoader seeded(numbered(9), {.shuffle = true, .seed = 5});
  DataLoader unseeded(numbered(9), {.shuffle = true});
  detail::set_default_seed(seeded, 6);
  detail::set_default_seed(unseeded, 5);
  EXPECT_EQ(one_loop(unseeded), one_loop(seeded));
  unseeded.next();
  EXPECT_TRUE(throws([&] { detail::set_default_seed(unseeded, 6); }, {"mid-epoch"}));
}

}  // namespace
}  // namespace lockstep::test
