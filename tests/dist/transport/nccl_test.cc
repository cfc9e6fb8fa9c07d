// The NCCL transport, on real NCCL where there is a GPU. scripts/gpu-check looks for these suites' names.
#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/runtime/config.h>

#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

using dist::ProcessGroup;
using dist::ReduceOp;

class OnGpu : public testing::Test {
  void SetUp() override {
    if (device().is_cpu()) GTEST_SKIP() << "NCCL carries only CUDA tensors";
  }
};

// A group of one sends nothing, so these tests make its communicator themselves.
class NcclAlone : public OnGpu {
 protected:
  std::unique_ptr<detail::Transport> connect() {
    if constexpr (kernels::kWithCuda) return detail::make_nccl_transport(group_.impl(), device());
    return nullptr;
  }

  ProcessGroup group_;
};

using NcclRanks = OnGpu;

TEST_F(NcclAlone, EveryCollectiveGivesBackEveryType) {
  const auto nccl = connect();
  for (const DType dtype : {U8, I32, I64, F16, BF16, F32, F64}) {
    const Tensor in = vec({1, 2, 3}, dtype);
    const Tensor gathered = zeros({3}, on_device(dtype));
    const Tensor scattered = zeros({3}, on_device(dtype));
    nccl->all_reduce(in, ReduceOp::Sum);
    nccl->broadcast(in, 0);
    nccl->all_gather(gathered, in);
    nccl->reduce_scatter(scattered, gathered, ReduceOp::Max);
    nccl->join();
    EXPECT_TRUE(equals(scattered, {1, 2, 3})) << dtype;
  }
}

TEST_F(NcclAlone, ACollectiveFollowsEarlierComputation) {
  const auto nccl = connect();
  const Tensor in = vec({1, 2});
  const Tensor out = vec({0, 0});
  synchronize(device());
  in.mul_(10);
  nccl->all_gather(out, in);
  nccl->join();
  EXPECT_TRUE(equals(out, {10, 20}));
}

TEST_F(NcclAlone, ComputationAfterAJoinFollowsTheCollective) {
  const auto nccl = connect();
  const Tensor in = vec({1, 2});
  const Tensor out = vec({0, 0});
  synchronize(device());
  nccl->all_gather(out, in);
  nccl->join();
  EXPECT_TRUE(equals(out * 10, {10, 20}));
}

TEST_F(NcclAlone, ADroppedTensorIsKeptUntilTheJoinAndNoLonger) {
  const auto nccl = connect();
  const Tensor out = vec({0, 0});
  const int64_t before = memory_stats(device()).live_bytes;
  nccl->all_gather(out, vec({1, 2}));
  EXPECT_GT(memory_stats(device()).live_bytes, before);
  vec({7, 7});  // would get the same memory
  nccl->join();
  EXPECT_EQ(memory_stats(device()).live_bytes, before);
  EXPECT_TRUE(equals(out, {1, 2}));
}

TEST_F(NcclAlone, ACommunicatorFinishesItsWorkAndCanBeMadeAgain) {
  for (const double value : {1, 2, 3}) {
    const Tensor out = vec({0});
    connect()->all_gather(out, vec({value}));
    EXPECT_TRUE(equals(out, {value}));
  }
}

TEST_F(NcclRanks, ComputationAndCollectivesTakeTurnsWithoutAHostWait) {
  on_ranks(2, [](const ProcessGroup& group) {
    const Tensor x = vec({1.0 + group.rank()});
    for (int round = 0; round < 3; ++round) {
      x.mul_(2);
      group.all_reduce(x);
      x.add_(group.rank());
    }
    // The ranks hold 1 and 2, then 6 and 7, then 26 and 27.
    EXPECT_TRUE(equals(x, {106.0 + group.rank()}));
  });
}

TEST_F(NcclRanks, UpToFourGpusSumAMegabyte) {
  const int ranks = std::clamp(cuda_device_count(), 2, 4);
  on_ranks(ranks, [&](const ProcessGroup& group) {
    constexpr int64_t kCount = (1 << 18) + 1;
    const Tensor x = full({kCount}, group.rank() + 1.0F).to(device());
    group.all_reduce(x);
    const auto sum = static_cast<float>(ranks * (ranks + 1)) / 2;
    EXPECT_TRUE(x.to_vector<float>() == std::vector<float>(kCount, sum));
  });
}

TEST_F(NcclRanks, OneRankGetsItsResultWhileTheOtherWaitsOnTheCpu) {
  on_ranks(2, [](const ProcessGroup& group) {
    const Tensor x = vec({3}) * (group.rank() + 1);
    group.all_reduce(x);
    if (group.rank() == 0) {
      EXPECT_TRUE(equals(x, {9}));
    }
    group.barrier();
  });
}

}  // namespace
}  // namespace lockstep::test
