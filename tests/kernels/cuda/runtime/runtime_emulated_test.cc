// The CUDA backend's memory, transfers and streams, seen through the emulator's counters and faults.
#include <algorithm>
#include <cstring>
#include <deque>
#include <numeric>
#include <thread>

#include <gtest/gtest.h>

#include <lockstep/kernels/calls/for_each.h>
#include <lockstep/kernels/calls/indexing.h>
#include <lockstep/kernels/cuda/runtime/allocator.h>
#include <lockstep/kernels/cuda/runtime/staging.h>
#include <lockstep/kernels/runtime/dispatch.h>

#include "emulator/emulator.h"
#include "support/checks.h"

namespace lockstep::kernels::cuda {
namespace {

using emulator::counters;
using lockstep::test::throws;

constexpr int64_t kMiB = 1 << 20;

// A fresh stream has an empty pool, so earlier tests do not matter.
class CudaRuntime : public testing::Test {
 protected:
  CudaRuntime() { empty_cache(gpu_); }

  int64_t read_one(const void* data) {
    int64_t value = -1;
    runtime(gpu_).read(&value, data, sizeof value);
    return value;
  }

  Buffer holding(int64_t value) {
    Buffer buffer(gpu_, sizeof value);
    runtime(gpu_).write(buffer.data(), &value, sizeof value);
    return buffer;
  }

  void gather(void* out, const void* source, const Buffer& index) {
    const IndexedDim dim{1, 1, "pick", runtime(gpu_).fault()};
    dispatch("gather", gpu_,
             ForEach<Gather>{1, {out, source, index.data<int64_t>(), 8, dim, {1, {nullptr, nullptr}}}});
  }

  // Lets the device hold about this much more than it does now.
  emulator::Faults room_for(int64_t bytes) {
    size_t free = 0;
    size_t total = 0;
    activate(gpu_);
    EXPECT_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
    return {.memory_limit = static_cast<int64_t>(total - free) + bytes};
  }

  Device gpu_ = Device::cuda();
  Stream stream_{gpu_};
  StreamGuard guard_{stream_};
};

class CudaCache : public CudaRuntime {
  void SetUp() override {
    if (!BlockCache::caching()) GTEST_SKIP() << "the memory cache is switched off";
  }
};

TEST_F(CudaRuntime, ZeroBytesAreANullPointer) { EXPECT_EQ(Buffer(gpu_, 0).data(), nullptr); }

TEST_F(CudaRuntime, StatsFollowAllocations) {
  const int64_t before = memory_stats(gpu_).live_bytes;
  {
    const Buffer buffer(gpu_, 4 * kMiB);
    EXPECT_EQ(memory_stats(gpu_).live_bytes, before + 4 * kMiB);
  }
  EXPECT_EQ(memory_stats(gpu_).live_bytes, before);
  EXPECT_GE(memory_stats(gpu_).peak_bytes, before + 4 * kMiB);
}

TEST_F(CudaCache, AFreedBlockIsReusedAtOnceOnItsStream) {
  const void* first = Buffer(gpu_, 1000).data();
  const emulator::Counters before = counters();
  EXPECT_EQ(Buffer(gpu_, 1000).data(), first);
  EXPECT_EQ(counters().device_mallocs, before.device_mallocs);
  EXPECT_EQ(counters().host_waits, before.host_waits);
}

TEST_F(CudaCache, AFreedBlockIsNotReusedOnAnotherStream) {
  const void* first = Buffer(gpu_, 1000).data();
  const StreamGuard other{Stream(gpu_)};
  EXPECT_NE(Buffer(gpu_, 1000).data(), first);
}

TEST_F(CudaCache, EmptyingTheCacheReturnsItsMemory) {
  const int64_t before = memory_stats(gpu_).cached_bytes;
  EXPECT_NE(Buffer(gpu_, 30 * kMiB).data(), nullptr);
  EXPECT_EQ(memory_stats(gpu_).cached_bytes, before + 30 * kMiB);
  empty_cache(gpu_);
  EXPECT_EQ(memory_stats(gpu_).cached_bytes, before);
}

TEST_F(CudaCache, RecordStreamDefersReuseUntilThatStreamIsDone) {
  const Stream side(gpu_);
  const Buffer index = holding(0);
  const Buffer copied(gpu_, 8);
  Buffer source = holding(42);
  const void* address = source.data();
  side.wait(Event(stream_));
  {
    const StreamGuard guard(side);
    gather(copied.data(), address, index);
  }
  record_stream(source.allocation(), side);
  source = {};
  const Buffer next = holding(7);
  EXPECT_NE(next.data(), address);
  side.synchronize();
  EXPECT_EQ(Buffer(gpu_, 8).data(), address);
  EXPECT_EQ(read_one(copied.data()), 42);
}

TEST_F(CudaRuntime, OutOfMemoryGivesTheSizesAndLeavesTheDeviceUsable) {
  const emulator::FaultGuard guard(room_for(32 * kMiB));
  EXPECT_THROW(Buffer(gpu_, 64 * kMiB), OutOfMemoryError);
  EXPECT_TRUE(throws([&] { const Buffer buffer(gpu_, 64 * kMiB); },
                     {"^out of memory on cuda:0", "asked for 64.0 MiB", "in use", "cached", "has 32 of"}));
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  EXPECT_EQ(read_one(holding(5).data()), 5);
}

TEST_F(CudaRuntime, TheCacheIsEmptiedBeforeMemoryRunsOut) {
  const emulator::FaultGuard guard(room_for(32 * kMiB));
  EXPECT_NE(Buffer(gpu_, 20 * kMiB).data(), nullptr);
  EXPECT_NE(Buffer(gpu_, 30 * kMiB).data(), nullptr);
}

TEST_F(CudaRuntime, DeferredBlocksAreAwaitedBeforeMemoryRunsOut) {
  const emulator::FaultGuard guard(room_for(32 * kMiB));
  {
    const Buffer buffer(gpu_, 20 * kMiB);
    const Stream side(gpu_);
    const StreamGuard on_side(side);
    runtime(gpu_).zero(buffer.data(), 8);
    record_stream(buffer.allocation(), side);
  }
  const int64_t waits = counters().host_waits;
  EXPECT_NE(Buffer(gpu_, 30 * kMiB).data(), nullptr);
  EXPECT_EQ(counters().host_waits, waits + 1);
}

TEST_F(CudaRuntime, AWriteDoesNotWaitAndAReadWaitsOnce) {
  runtime(gpu_).fault();
  const int64_t waits = counters().host_waits;
  int64_t value = 11;
  const Buffer buffer(gpu_, sizeof value);
  runtime(gpu_).write(buffer.data(), &value, sizeof value);
  std::memset(&value, 0, sizeof value);
  EXPECT_EQ(counters().host_waits, waits);
  EXPECT_EQ(read_one(buffer.data()), 11);
  EXPECT_EQ(counters().host_waits, waits + 1);
}

TEST_F(CudaRuntime, ATransferOfSeveralPiecesArrivesWhole) {
  std::vector<int64_t> sent(2 * kMiB + 3);
  std::iota(sent.begin(), sent.end(), 0);
  std::vector<int64_t> received(sent.size());
  const Buffer buffer(gpu_, sent.size() * 8);
  runtime(gpu_).write(buffer.data(), sent.data(), sent.size() * 8);
  runtime(gpu_).read(received.data(), buffer.data(), sent.size() * 8);
  EXPECT_TRUE(sent == received);
}

TEST_F(CudaRuntime, StagingWaitsWhenTooMuchIsInFlight) {
  PinnedPool pool;
  BlockCache::Block* block = pool.acquire(PinnedPool::kMaxBytesInFlight);
  const Buffer pending = holding(1);
  pool.release(block, Event(stream_));
  const int64_t waits = counters().host_waits;
  pool.release(pool.acquire(1), std::nullopt);
  EXPECT_EQ(counters().host_waits, waits + 1);
  pool.trim();
}

TEST_F(CudaRuntime, ADroppedReadCannotOverwriteALaterTransfer) {
  const Buffer old = holding(1);
  runtime(gpu_).start_read(old.data(), 8).reset();
  EXPECT_EQ(read_one(holding(2).data()), 2);
}

TEST_F(CudaCache, AWarmLoopAllocatesNothingAndWaitsOnlyForOldReads) {
  std::deque<std::unique_ptr<PendingRead>> reads;
  emulator::Counters warm;
  for (int64_t step = 0; step < 60; ++step) {
    if (step == 20) warm = counters();
    reads.push_back(runtime(gpu_).start_read(holding(step).data(), 8));
    if (reads.size() <= 8) continue;
    EXPECT_EQ(*static_cast<const int64_t*>(reads.front()->wait()), step - 8);
    reads.pop_front();
  }
  EXPECT_EQ(counters().device_mallocs, warm.device_mallocs);
  EXPECT_EQ(counters().pinned_mallocs, warm.pinned_mallocs);
  EXPECT_EQ(counters().host_waits, warm.host_waits + 40);
}

TEST_F(CudaRuntime, ABadIndexIsRaisedOnceAndOnlyOnItsOwnThread) {
  const Buffer out(gpu_, 8);
  gather(out.data(), holding(3).data(), holding(9));
  stream_.synchronize();
  std::thread([&] {
    runtime(gpu_).fault();
    EXPECT_NO_THROW(synchronize(gpu_));
  }).join();
  EXPECT_TRUE(throws([&] { synchronize(gpu_); }, {"^pick", "index 9", "below 1"}));
  EXPECT_EQ(read_one(out.data()), 0);
}

TEST_F(CudaRuntime, AGuardAppliesToItsOwnThreadAndDevice) {
  EXPECT_EQ(activate(gpu_).id(), stream_.id());
  EXPECT_EQ(activate(Device::cuda(1)).device(), Device::cuda(1));
  uintptr_t ids[2] = {};
  for (uintptr_t& id : ids) std::thread([&] { id = activate(gpu_).id(); }).join();
  EXPECT_NE(ids[0], stream_.id());
  EXPECT_EQ(ids[0], ids[1]);
}

TEST(NoDriver, AskingForCudaIsAClearError) {
  {
    const emulator::FaultGuard guard({.no_driver = true});
    EXPECT_EQ(cuda_device_count(), 0);
    EXPECT_TRUE(throws([] { static_cast<void>(Device("cuda")); },
                       {"^Device", "no NVIDIA driver was found", "CUDA error 35"}));
  }
  EXPECT_EQ(cuda_device_count(), 8);
}

TEST(NoDriver, TheBestDeviceIsTheCpuAndOneLineSaysWhy) {
  const emulator::FaultGuard guard({.no_driver = true});
  testing::internal::CaptureStderr();
  const Device best = Device::best();
  const std::string message = testing::internal::GetCapturedStderr();
  EXPECT_EQ(best, Device::cpu());
  EXPECT_EQ(std::ranges::count(message, '\n'), 1) << message;
  EXPECT_TRUE(message.starts_with("lockstep: running on the CPU: no NVIDIA driver was found")) << message;
}

}  // namespace
}  // namespace lockstep::kernels::cuda
