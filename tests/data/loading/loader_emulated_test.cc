// The loader's copies to a GPU. The emulator runs work only when a wait forces it, so a missing one shows.
#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/kernels/cuda/runtime/stream.h>
#include <lockstep/kernels/runtime/block_cache.h>

#include "data/loading/datasets.h"
#include "emulator/emulator.h"

namespace lockstep::test {
namespace {

using data::Batch;
using data::DataLoader;

DataLoader on_gpu(int64_t size, int workers) {
  DataLoader loader(numbered(size), {.batch_size = 4, .num_workers = workers});
  loader.to(Device::cuda());
  return loader;
}

TEST(LoaderCopies, ComputeSeesEachBatchThoughTheHostNeverWaits) {
  for (const int workers : {0, 2}) {
    DataLoader loader = on_gpu(64, workers);
    const int64_t waits = emulator::counters().host_waits;
    Tensors doubled;
    for (const Batch& batch : loader) doubled.push_back(batch[0] * 2);
    EXPECT_EQ(emulator::counters().host_waits, waits);
    EXPECT_TRUE(identical(cat(doubled), arange(64) * 2));
  }
}

TEST(LoaderCopies, ALaterCopyDoesNotOverwriteABatchThatComputeHasYetToRead) {
  DataLoader loader = on_gpu(8, 0);
  const Tensor first = loader.next()[0] * 2;
  // Another stream takes the second batch, which forces its copy while the product is still queued.
  {
    const kernels::cuda::StreamGuard other{kernels::cuda::Stream(Device::cuda())};
    EXPECT_TRUE(equals(loader.next()[0], {4, 5, 6, 7}));
  }
  EXPECT_TRUE(equals(first, {0, 2, 4, 6}));
}

TEST(LoaderCopies, DoNotQueueBehindCompute) {
  DataLoader loader = on_gpu(4, 0);
  const Batch batch = loader.next();
  const void* block = batch[0].impl().storage->buffer.allocation().block;
  // Memory belongs to the stream that it was allocated on, which is the one that copied.
  EXPECT_NE(static_cast<const kernels::BlockCache::Block*>(block)->pool,
            kernels::cuda::activate(Device::cuda()).id());
}

TEST(LoaderCopies, AWarmEpochAllocatesNothingAndEveryByteComesBack) {
  if (is_switched_on("LOCKSTEP_NO_MEMORY_CACHE")) GTEST_SKIP() << "needs the memory cache";
  const auto run = [] {
    {
      DataLoader loader = on_gpu(64, 2);
      for (const Batch& batch : loader) batch[1].sum();
      loader.next();  // leaves copies that nobody takes
    }
    emulator::synchronize();
    return memory_stats(Device::cuda()).live_bytes;
  };
  const int64_t live = run();
  const emulator::Counters before = emulator::counters();
  EXPECT_EQ(run(), live);
  EXPECT_EQ(emulator::counters().device_mallocs, before.device_mallocs);
  EXPECT_EQ(emulator::counters().pinned_mallocs, before.pinned_mallocs);
}

TEST(LoaderCopies, ATensorDatasetOnTheGpuTakesOneLaunchPerTensor) {
  const data::TensorDataset dataset({zeros({64, 3}, {.device = Device::cuda()})});
  DataLoader loader(dataset, {.batch_size = 32, .shuffle = true});
  const emulator::Counters before = emulator::counters();
  loader.next();
  EXPECT_EQ(emulator::counters().launches, before.launches + 1);
  EXPECT_EQ(emulator::counters().host_waits, before.host_waits);
}

TEST(LoaderCopies, GoToWhicheverDeviceIsAskedFor) {
  const data::TensorDataset dataset({arange(4).to(Device::cuda(0)), arange(4)});
  DataLoader loader(dataset, {.num_workers = 1});
  double index = 0;
  for (const Device target : {Device::cuda(1), Device::cpu(), Device::cuda(0)}) {
    loader.to(target);
    const Batch batch = loader.next();
    for (const Tensor& x : batch.tensors) {
      EXPECT_EQ(x.device(), target);
      EXPECT_TRUE(equals(x, {index}));
    }
    ++index;
  }
}

TEST(LoaderCopies, OutOfMemoryInAWorkerReachesTheLoopAndLosesNoBatch) {
  DataLoader loader = on_gpu(8, 1);
  emulator::synchronize();
  empty_cache(Device::cuda());
  {
    const emulator::FaultGuard full({.memory_limit = 0});
    EXPECT_THROW(loader.next(), OutOfMemoryError);
  }
  EXPECT_EQ(one_loop(loader), range(0, 8));
}

}  // namespace
}  // namespace lockstep::test
