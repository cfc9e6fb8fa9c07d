#include <atomic>
#include <latch>
#include <set>
#include <thread>

#include "data/loading/datasets.h"

namespace lockstep::test {
namespace {

using data::Batch;
using data::DataLoader;
using data::Sample;

Sample noise(int64_t /*index*/) { return {rand({2})}; }

Values two_epochs(DataLoader loader) {
  loader.to(device());
  Tensors batches;
  while (loader.epoch() < 2) {
    for (const Batch& batch : loader) batches.push_back(batch[0]);
  }
  return values(cat(batches));
}

TEST(LoaderWorkers, ChangeNeitherTheOrderNorTheRandomDraws) {
  const auto jitter = [](const std::vector<Sample>& samples) {
    Tensors rows;
    for (const Sample& sample : samples) rows.push_back(sample[0] + rand({2}));
    return Tensors{stack(rows)};
  };
  const auto run = [&](int workers) {
    return two_epochs(
        DataLoader(Computed(23, noise),
                   {.batch_size = 3, .shuffle = true, .num_workers = workers, .collate_fn = jitter}));
  };
  const Values alone = run(0);
  for (const int workers : {1, 2, 9}) EXPECT_EQ(run(workers), alone) << workers;
}

TEST(LoaderWorkers, DrawsDifferBySampleEpochAndSeedAndLeaveTheLoopsGeneratorAlone) {
  const StateDict before = default_generator().state_dict();
  const Values draws = two_epochs(DataLoader(Computed(6, noise), {.batch_size = 2}));
  EXPECT_EQ(std::set(draws.begin(), draws.end()).size(), 24);
  EXPECT_EQ(two_epochs(DataLoader(Computed(6, noise), {.batch_size = 5})), draws);
  EXPECT_NE(two_epochs(DataLoader(Computed(6, noise), {.batch_size = 2, .seed = 1})), draws);
  EXPECT_TRUE(identical(default_generator().state_dict(), before));
}

TEST(LoaderWorkers, TheLoopsAutocastAndGradModeDoNotReachTheDataSet) {
  const Tensor weight = ones({2, 2}).requires_grad_();
  const Computed dataset(1, [&](int64_t /*index*/) { return Sample{matmul(weight, weight)}; });
  const amp::Autocast autocast(BF16);
  for (const int workers : {0, 1}) {
    const Batch batch = DataLoader(dataset, {.num_workers = workers}).next();
    EXPECT_EQ(batch[0].dtype(), F32);
    EXPECT_FALSE(batch[0].requires_grad());
  }
}

TEST(LoaderWorkers, RunAtOnceAndStillDeliverInOrder) {
  std::latch later_ones_read(2);
  const Computed dataset(3, [&](int64_t index) {
    index == 0 ? later_ones_read.wait() : later_ones_read.count_down();
    return just_index(index);
  });
  DataLoader loader(dataset, {.num_workers = 2});
  EXPECT_EQ(one_loop(loader), range(0, 3));
}

TEST(LoaderWorkers, EachUsesOneOpenMPThread) {
  const int before = get_num_threads();
  set_num_threads(3);
  const Computed dataset(1, [](int64_t /*index*/) { return just_index(get_num_threads()); });
  EXPECT_TRUE(equals(DataLoader(dataset, {.num_workers = 1}).next()[0], {1}));
  EXPECT_EQ(get_num_threads(), 3);
  set_num_threads(before);
}

TEST(LoaderWorkers, ReadAheadAsFarAsAllowedAndNoFurther) {
  std::atomic<int64_t> reads = 0;
  const Computed dataset(30, [&](int64_t index) {
    ++reads;
    reads.notify_all();
    return just_index(index);
  });
  {
    DataLoader loader(dataset, {.num_workers = 2, .prefetch_factor = 3});
    for (const Batch& batch : loader) {
      const int64_t allowed = std::min<int64_t>(batch.indices[0] + 1 + 2 * 3, 30);
      for (int64_t seen = reads; seen < allowed; seen = reads) reads.wait(seen);
      std::this_thread::yield();
      EXPECT_EQ(reads, allowed);
    }
  }
  EXPECT_EQ(reads, 30);
}

TEST(LoaderWorkers, AnExceptionReachesTheLoopAtItsBatchWhichIsNotTaken) {
  struct Unreadable {
    int64_t index;
  };
  for (const int workers : {0, 3}) {
    std::atomic<bool> broken = true;
    const Computed dataset(10, [&](int64_t index) {
      if (broken && (index == 5 || index == 8)) throw Unreadable{index};
      return just_index(index);
    });
    DataLoader loader(dataset, {.batch_size = 2, .num_workers = workers});
    Indices firsts;
    try {
      for (const Batch& batch : loader) firsts.push_back(batch.indices[0]);
      ADD_FAILURE() << "nothing was thrown";
    } catch (const Unreadable& error) {
      EXPECT_EQ(error.index, 5);
    }
    EXPECT_EQ(firsts, (Indices{0, 2}));
    broken = false;
    EXPECT_EQ(one_loop(loader), range(4, 10));
  }
}

TEST(LoaderWorkers, StopInTheMiddleOfABatchWhenTheLoaderGoes) {
  std::latch reading(1);
  std::atomic<int64_t> reads = 0;
  const Computed slow(2000, [&](int64_t index) {
    ++reads;
    if (index == 1000) reading.count_down();
    if (index >= 1000) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return Sample{};
  });
  {
    DataLoader loader(slow, {.batch_size = 1000, .num_workers = 1});
    loader.begin();
    reading.wait();
  }
  EXPECT_LT(reads, 2000);
}

TEST(LoaderWorkers, LeavingAtAnyPointFreesEverything) {
  const data::TensorDataset dataset = numbered(40);
  for (int batches = 0; batches < 12; ++batches) {
    const int64_t before = memory_stats().live_bytes;
    {
      DataLoader loader(dataset, {.batch_size = 4, .num_workers = 3});
      loader.to(device());
      for (int i = 0; i < batches; ++i) loader.next();
    }
    EXPECT_EQ(memory_stats().live_bytes, before);
  }
}

TEST(LoaderWorkers, ALoopSurvivesItsLoaderBeingMoved) {
  DataLoader loader(numbered(3), {.num_workers = 1});
  auto iterator = loader.begin();
  loader = DataLoader(numbered(1));
  EXPECT_EQ((++iterator)->indices, Indices{1});
}

}  // namespace
}  // namespace lockstep::test
