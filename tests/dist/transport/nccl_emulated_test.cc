// What the NCCL path asks of NCCL and of the driver, and how it fails, which only the emulator can show.
#include <csignal>
#include <cstdlib>
#include <fstream>

#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/dist/data_parallel.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/cuda/runtime/staging.h>

#include "emulator/emulator.h"
#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

using dist::CommunicationError;
using dist::ProcessGroup;
using emulator::counters;

class EmulatedNccl : public testing::Test {
  void SetUp() override {
    if (device().is_cpu()) GTEST_SKIP() << "NCCL carries only CUDA tensors";
  }
};

/// Both ranks agree on a sum, and only rank 0 starts it.
Tensor strand_a_sum(const ProcessGroup& group) {
  Tensor x = vec({1, 2});
  group.all_reduce(x);
  synchronize(device());
  group.barrier();
  if (group.rank() == 0) {
    group.impl().start_all_reduce(x);
    group.impl().join();
  }
  return x;
}

/// A communicator of one rank with a collective that the compute stream waits for, and that never ends.
class StuckNccl : public EmulatedNccl {
 protected:
  void expect_to_end(const std::function<void()>& wait, emulator::Faults faults = {}) {
    faults.nccl_hangs = true;
    const Tensor x = vec({1, 2});
    const auto nccl = detail::make_nccl_transport(group_.impl(), device());
    const int64_t aborted = counters().communicators_aborted;
    const emulator::FaultGuard stuck(faults);
    nccl->all_reduce(x, dist::ReduceOp::Sum);
    nccl->join();
    EXPECT_TRUE(throws<CommunicationError>(wait, {"timeout of 0.2 s", "all_reduce of 2 f32 on cuda:0"}));
    EXPECT_EQ(counters().communicators_aborted, aborted + 1);
    EXPECT_TRUE(throws<CommunicationError>([&] { values(x); }, {"timeout"})) << "garbage was read";
    EXPECT_TRUE(throws<CommunicationError>([&] { nccl->broadcast(x, 0); }, {"timeout"}));
  }

  ProcessGroup group_ = dist::init_process_group({.timeout = dist::Seconds(0.2), .world_size = 1, .rank = 0});
};

TEST_F(StuckNccl, AReadEnds) {
  expect_to_end([] { values(vec({1})); });
}

TEST_F(StuckNccl, SynchronizeEnds) {
  expect_to_end([] { synchronize(device()); });
}

TEST_F(StuckNccl, APendingReadEnds) {
  expect_to_end([] { kernels::runtime(device()).start_read(detail::data(vec({1})), 4)->wait(); });
}

TEST_F(StuckNccl, EmptyingTheCacheEnds) {
  expect_to_end([] { empty_cache(device()); });
}

TEST_F(StuckNccl, AnAllocationThatHasToFreeTheCacheEnds) {
  expect_to_end([] { empty({int64_t{1} << 40}, on_device()); });
}

TEST_F(StuckNccl, AWaitForStagingMemoryEnds) {
  using namespace kernels::cuda;
  PinnedPool pool;
  expect_to_end([&] {
    pool.release(pool.acquire(1), Event(activate(device())));
    pool.acquire(PinnedPool::kMaxBytesInFlight);
  });
  synchronize(device());
  pool.trim();
}

TEST_F(StuckNccl, TheWatchdogFreesAHostThatIsBlockedOnAFullQueue) {
  expect_to_end([] {
    const Tensor x = vec({1});
    const int64_t aborted = counters().communicators_aborted;
    for (int i = 0; i < 1100; ++i) kernels::runtime(device()).zero(detail::data(x), 4);
    EXPECT_EQ(counters().communicators_aborted, aborted + 1);
    synchronize(device());
  });
}

TEST_F(StuckNccl, AReadEndsThoughEveryThreadThatAsksCudaIsBlocked) {
  expect_to_end([] { values(vec({1})); }, {.queries_block = true});
}

TEST_F(StuckNccl, AnAbortThatNeverReturnsEndsTheProcessWithTheCause) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(expect_to_end([] { values(vec({1})); }, {.nccl_abort_blocks = true}),
              testing::ExitedWithCode(1), "rank 0 has been blocked inside CUDA or NCCL for 10 s");
}

TEST_F(StuckNccl, AFailedStartWhoseAbortNeverReturnsEndsTheProcess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const emulator::FaultGuard faults({.nccl_needs_bytes = int64_t{1} << 40, .nccl_abort_blocks = true});
  EXPECT_EXIT(detail::make_nccl_transport(group_.impl(), device()), testing::ExitedWithCode(1),
              "rank 0 has been blocked inside CUDA or NCCL for 10 s");
}

TEST_F(StuckNccl, WorkLostAtShutdownIsReportedByTheNextRead) {
  const Tensor x = vec({1, 2});
  {
    const emulator::FaultGuard stuck({.nccl_hangs = true});
    detail::make_nccl_transport(group_.impl(), device())->all_reduce(x, dist::ReduceOp::Sum);
  }
  EXPECT_TRUE(throws<CommunicationError>([&] { values(x); }, {"timeout", "all_reduce"}));
  EXPECT_TRUE(equals(vec({3}), {3}));
}

TEST_F(EmulatedNccl, ANetworkErrorIsQuotedWithoutWaitingForTheDeadline) {
  const ProcessGroup group =
      dist::init_process_group({.timeout = dist::Seconds(1e6), .world_size = 1, .rank = 0});
  const auto nccl = detail::make_nccl_transport(group.impl(), device());
  const emulator::FaultGuard stuck({.nccl_hangs = true});
  nccl->all_reduce(vec({1}), dist::ReduceOp::Sum);
  nccl->join();
  const emulator::FaultGuard down({.nccl_hangs = true, .nccl_network_down = true});
  EXPECT_TRUE(
      throws<CommunicationError>([] { synchronize(device()); }, {"NCCL: remote error: the network is down"}));
}

TEST_F(EmulatedNccl, AnEndedCommunicatorIsFinalizedAndDestroyed) {
  const ProcessGroup group;
  const emulator::Counters before = counters();
  detail::make_nccl_transport(group.impl(), device())->all_reduce(vec({1}), dist::ReduceOp::Sum);
  EXPECT_EQ(counters().communicators_destroyed, before.communicators_destroyed + 1);
  EXPECT_EQ(counters().communicators_aborted, before.communicators_aborted);
}

TEST_F(EmulatedNccl, CollectivesReuseTheirEvents) {
  const ProcessGroup group;
  const auto nccl = detail::make_nccl_transport(group.impl(), device());
  const emulator::Counters before = counters();
  for (int i = 0; i < 100; ++i) {
    nccl->all_reduce(vec({1}), dist::ReduceOp::Sum);
    nccl->join();
    synchronize(device());
  }
  EXPECT_LT(counters().events_created - before.events_created, 10);
  EXPECT_EQ(counters().events_destroyed, before.events_destroyed);
}

TEST_F(EmulatedNccl, TheCacheMakesRoomForNcclsStart) {
  empty_cache(device());
  size_t free = 0;
  size_t total = 0;
  ASSERT_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
  empty({8 << 20}, on_device());  // leaves 32 MiB in the cache
  const emulator::FaultGuard guard({.nccl_needs_bytes = static_cast<int64_t>(free) - (16 << 20)});
  const ProcessGroup group;
  EXPECT_NO_THROW(detail::make_nccl_transport(group.impl(), device()));
}

TEST_F(EmulatedNccl, NcclWithoutMemoryIsAnOutOfMemoryErrorThatTheOtherRankHearsOf) {
  for (const bool at_start : {true, false}) {
    on_ranks(2, [&](const ProcessGroup& group) {
      const Tensor x = vec({1});
      const auto sum = [&] {
        group.all_reduce(x);
        synchronize(device());
      };
      if (!at_start) sum();
      const emulator::FaultGuard guard({.nccl_needs_bytes = int64_t{group.rank()} << 40});
      if (group.rank() == 1) {
        EXPECT_TRUE(throws<OutOfMemoryError>(sum, {"^out of memory", "NCCL", "smaller batch"}));
      } else {
        EXPECT_TRUE(throws<CommunicationError>(sum, {"rank 1 gave up", "out of memory"}));
      }
    });
  }
}

TEST_F(EmulatedNccl, NvlsIsOffUnlessTheUserHasChosen) {
  on_processes(1, [](int /*rank*/) {
    const std::string file = shared_folder() + "/nccl.conf";
    setenv("NCCL_CONF_FILE", file.c_str(), 1);
    const auto uses_nvls_with = [](const char* name, const char* value) {
      unsetenv("NCCL_NVLS_ENABLE");
      setenv(name, value, 1);
      const int64_t before = counters().communicators_with_nvls;
      const ProcessGroup group;
      detail::make_nccl_transport(group.impl(), device());
      return counters().communicators_with_nvls > before;
    };
    EXPECT_TRUE(uses_nvls_with("NCCL_ALGO", "NVLSTree"));
    EXPECT_FALSE(uses_nvls_with("NCCL_ALGO", "Ring"));
    EXPECT_FALSE(uses_nvls_with("NCCL_ALGO", "^NVLSTree"));
    EXPECT_TRUE(uses_nvls_with("NCCL_NVLS_ENABLE", "1"));
    std::ofstream(file) << "NCCL_DEBUG=WARN\nNCCL_NVLS_ENABLE=1\n";
    EXPECT_TRUE(uses_nvls_with("NCCL_ALGO", "Ring"));
  });
}

TEST_F(EmulatedNccl, RanksThatPassForTwoHostsCanShareAGpu) {
  setenv("LOCKSTEP_TEST_SHARE_GPU", "1", 1);
  on_ranks(2, [](const ProcessGroup& group) {
    EXPECT_EQ(device(), Device::cuda(0));
    const Tensor x = vec({1.0 + group.rank()});
    group.all_reduce(x);
    EXPECT_TRUE(equals(x, {3}));
  });
  unsetenv("LOCKSTEP_TEST_SHARE_GPU");
}

TEST_F(EmulatedNccl, ADeadRankIsNamedAndTheCommunicatorAborted) {
  const auto body = [](int rank) {
    const ProcessGroup group = dist::init_process_group();
    const Tensor x = strand_a_sum(group);
    group.barrier();
    if (rank == 1) std::raise(SIGKILL);
    EXPECT_TRUE(throws<CommunicationError>([&] { values(x); }, {"rank 1 died"}));
    EXPECT_EQ(counters().communicators_aborted, 1);
  };
  on_processes(2, body, 1);
}

TEST_F(EmulatedNccl, AStalledRankIsNamedAndTheCommunicatorAborted) {
  const auto body = [](int rank) {
    // The short deadline must not also cover the start of the processes.
    const ProcessGroup patient = dist::init_process_group();
    const ProcessGroup group = dist::init_process_group({.timeout = dist::Seconds(2)});
    const Tensor x = strand_a_sum(group);
    if (rank == 0) {
      EXPECT_TRUE(throws<CommunicationError>([&] { values(x); }, {"rank 1 stalled", "all_reduce of 2 f32"}));
      EXPECT_EQ(counters().communicators_aborted, 1);
    }
    patient.barrier();
  };
  on_processes(2, body);
}

TEST_F(EmulatedNccl, UnwindingAbortsAndTellsTheRankThatWaits) {
  on_processes(2, [](int rank) {
    const auto run = [&] {
      const emulator::FaultGuard stuck({.nccl_hangs = rank == 1});
      const ProcessGroup group = dist::init_process_group();
      const Tensor x = vec({1});
      group.all_reduce(x);
      group.barrier();
      if (rank == 1) throw Error("a bug");
      values(x);
    };
    EXPECT_TRUE(throws(run, {rank == 1 ? "a bug" : "rank 1 gave up"}));
    EXPECT_EQ(counters().communicators_aborted, 1);
  });
}

TEST_F(EmulatedNccl, TwoRanksOnOneGpuAreToldWhatToDo) {
  on_ranks(2, [](const ProcessGroup& group) {
    const Tensor x = ones({1}, {.device = Device::cuda(0)});
    EXPECT_TRUE(throws<CommunicationError>([&] { group.all_reduce(x); }, {"Duplicate GPU", "local_rank()"}));
    EXPECT_EQ(counters().communicators_aborted, 1);
  });
}

TEST_F(EmulatedNccl, VariablesThatWouldMakeNcclUnsafeAreRefused) {
  const ProcessGroup group;
  for (const char* name : {"NCCL_COMM_BLOCKING", "NCCL_COMM_ID"}) {
    setenv(name, "1", 1);
    EXPECT_TRUE(
        throws([&] { detail::make_nccl_transport(group.impl(), device()); }, {"rank 0", name, "unset it"}));
    unsetenv(name);
  }
}

struct Mlp : nn::Module {
  nn::Linear& first = child("first", nn::Linear(4, 8));
  nn::Linear& second = child("second", nn::Linear(8, 8));
  nn::Linear& last = child("last", nn::Linear(8, 1));
  Tensor operator()(const Tensor& x) { return last(relu(second(relu(first(x))))).mean(); }
};

// 40 bytes: room for the last layer and no more.
constexpr dist::DataParallelOptions kSmallBuckets{.bucket_cap_mb = 40.0 / (1 << 20)};

TEST_F(EmulatedNccl, TheFirstBucketLeavesBeforeBackwardEnds) {
  on_ranks(2, [](const ProcessGroup& group) {
    Mlp model;
    model.to(device());
    const dist::DataParallel ddp(model, group, kSmallBuckets);
    const Tensor loss = model(sample({3, 4}, F32));
    const emulator::Counters before = counters();
    loss.backward({.sync = true});
    const emulator::Counters after = counters();

    const auto trace = emulator::collective_trace();
    const auto buckets = std::span(trace).last(after.collectives - before.collectives);
    ASSERT_GE(buckets.size(), 3U);
    EXPECT_TRUE(buckets.front().call.starts_with("ncclAllReduce")) << buckets.front().call;
    // Of the five products, the last layer's gradients need two.
    EXPECT_EQ(after.gemms - before.gemms, 5);
    EXPECT_LE(buckets.front().before.gemms - before.gemms, 2);
    // Each bucket waits for its gradients, and computation waits once, after the last.
    EXPECT_EQ(buckets.back().before.stream_waits - before.stream_waits, std::ssize(buckets));
    EXPECT_EQ(after.stream_waits - before.stream_waits, std::ssize(buckets) + 1);
    EXPECT_EQ(after.host_waits, before.host_waits);
  });
}

void check_warm_step(const ProcessGroup& group, bool sharded) {
  Mlp model;
  model.to(device());
  const dist::DataParallel ddp(model, group,
                               {.bucket_cap_mb = kSmallBuckets.bucket_cap_mb, .shard_optimizer = sharded});
  optim::AdamW optimizer(model.parameters(), {.max_grad_norm = 1});
  amp::GradScaler scaler;
  const Tensor x = sample({3, 4}, F32) * (group.rank() + 1);
  emulator::Counters before;
  // Step n reads the status of step n - 8.
  for (int step = 0; step < 10; ++step) {
    before = counters();
    const amp::Autocast autocast(F16);
    optimizer.zero_grad();
    scaler.backward(model(x), {.weight = 3, .sync = true});
    scaler.step(optimizer);
  }
  const emulator::Counters after = counters();
  EXPECT_GT(after.collectives, before.collectives);
  EXPECT_LE(after.newest_awaited, before.enqueued);
  if (is_switched_on("LOCKSTEP_NO_MEMORY_CACHE")) return;
  EXPECT_EQ(after.device_mallocs, before.device_mallocs);
  EXPECT_EQ(after.pinned_mallocs, before.pinned_mallocs);
}

TEST_F(EmulatedNccl, AWarmDistributedStepNeitherWaitsForItsOwnWorkNorAllocates) {
  on_ranks(2, [](const ProcessGroup& group) {
    for (const bool sharded : {false, true}) check_warm_step(group, sharded);
  });
}

}  // namespace
}  // namespace lockstep::test
