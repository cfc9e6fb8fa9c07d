// Jobs in which not every two ranks are connected, and what their agreements cost.
#include <bit>
#include <numeric>

#include <lockstep/dist/control/channel.h>
#include <lockstep/dist/control/topology.h>
#include <lockstep/dist/transport/group.h>

#include "dist/replicas/replicas.h"

namespace lockstep::test {
namespace {

constexpr int kManyRanks = 13;

TEST(Topology, HasLogarithmicallyManyPeersAndATreeAmongThem) {
  for (const int size : {2, 3, 8, 9, 13, 64, 100, 1024}) {
    const int depth = static_cast<int>(std::bit_width(static_cast<unsigned>(size - 1)));
    int children = 0;
    for (int rank = 0; rank < size; ++rank) {
      const std::vector<int> peers = detail::peers_of(rank, size);
      EXPECT_LE(std::ssize(peers), std::max(2 * depth, 7));
      for (const int peer : peers) EXPECT_EQ(std::ranges::count(detail::peers_of(peer, size), rank), 1);
      for (const int child : detail::children_of(rank, size)) {
        ++children;
        EXPECT_EQ(detail::parent_of(child), rank);
        EXPECT_EQ(std::ranges::count(peers, child), 1);
      }
    }
    EXPECT_EQ(children, size - 1);
  }
}

TEST(Topology, LongListsOfRanksAreNamedAsRanges) {
  std::vector<int> ranks(256);
  std::iota(ranks.begin(), ranks.end(), 0);
  std::erase_if(ranks, [](int rank) { return rank == 2 || rank == 254; });
  EXPECT_EQ(detail::name_ranks(ranks), "ranks 0, 1, 3 to 253 and 255");
}

class ManyRanks : public testing::Test {
  void SetUp() override {
    if (device().is_cuda()) GTEST_SKIP() << "it uses no GPU";
  }
};

TEST_F(ManyRanks, LearnWhichOfThemDiffersAndGoOn) {
  on_ranks(kManyRanks, [](Group group) {
    const auto call = [&] { group.rank() == 6 ? group.all_reduce(zeros({1})) : group.barrier(); };
    EXPECT_TRUE(
        throws<dist::MismatchError>(call, {"ranks 0 to 5 and 7 to 12 called barrier; rank 6 called all_"}));

    Pair model;
    const dist::DataParallel ddp(model, group);
    const auto backward = [&](bool weighted) {
      sloped(model.a, 1).backward({.weight = weighted ? TensorOrScalar(2) : TensorOrScalar(), .sync = true});
    };
    EXPECT_TRUE(
        throws<dist::MismatchError>([&] { backward(group.rank() == 11); }, {"with a weight on rank 11"}));
    backward(false);
    EXPECT_TRUE(equals(model.a.grad(), {1}));
  });
}

void check_collectives(Group group, int64_t per_rank) {
  const int n = group.world_size();
  const auto input_of = [&](int rank) {
    const GeneratorGuard guard{Generator(rank)};
    return randn({n * per_rank});
  };
  const auto own_part = [&](In x) {
    return x.slice(0, group.rank() * per_rank, (group.rank() + 1) * per_rank);
  };
  for (const DType dtype : {F32, BF16}) {
    Tensor sum = input_of(0).to(dtype).to(F32);
    for (int rank = 1; rank < n; ++rank) sum = sum + input_of(rank).to(dtype).to(F32);
    const Tensor x = input_of(group.rank()).to(dtype);
    EXPECT_TRUE(identical(group.reduce_scatter(x), own_part(sum).to(dtype)));
    group.all_reduce(x);
    EXPECT_TRUE(identical(x, sum.to(dtype)));
  }
  EXPECT_TRUE(identical(cat(group.all_gather(own_part(input_of(0)))), input_of(0)));
  const Tensor x = input_of(group.rank());
  group.broadcast(x, 5);
  EXPECT_TRUE(identical(x, input_of(5)));
}

TEST_F(ManyRanks, SumInRankOrderThroughRelaysAndThroughSharedMemory) {
  on_processes(kManyRanks, [](int /*rank*/) {
    for (const char* without_shared_memory : {"0", "1"}) {
      setenv("LOCKSTEP_NO_SHARED_MEMORY", without_shared_memory, 1);
      const dist::ProcessGroup group = dist::init_process_group();
      for (const int64_t per_rank : {1, 23'000})
        check_collectives(group, per_rank);  // the second takes two rounds
    }
  });
}

TEST_F(ManyRanks, SendNoMoreWhenEachUsesOtherParametersOrHasAnotherMetric) {
  on_ranks(kManyRanks, [](Group group) {
    nn::Sequential model;
    for (int i = 0; i < kManyRanks; ++i) model.append(nn::Linear(1, 1));
    const dist::DataParallel ddp(model, group);
    optim::SGD sgd(model.parameters(), {.lr = 0.1});
    optim::ReduceLROnPlateau plateau(sgd);
    training::Metric metric(group);
    const auto traffic_of_step = [&](int variant) {
      const detail::ControlTraffic before = group.impl().control_traffic();
      sgd.zero_grad();
      sloped(model.parameters()[variant], 1).backward({.sync = true});
      sgd.step();
      metric.add(variant);
      metric.compute();
      plateau.step(variant);
      const detail::ControlTraffic after = group.impl().control_traffic();
      return std::pair(after.messages - before.messages, after.bytes - before.bytes);
    };
    traffic_of_step(0);
    // A child's next call may come early, so only the leaves of the tree count exactly.
    const auto [messages, bytes] = traffic_of_step(0);
    const auto [varied_messages, varied_bytes] = traffic_of_step(group.rank());
    if (detail::children_of(group.rank(), kManyRanks).empty()) {
      EXPECT_EQ(messages, 4 * 2);
      EXPECT_EQ(varied_messages, messages);
      EXPECT_NEAR(varied_bytes, bytes, 4);  // the digits of the counts that the actions quote
    }
    EXPECT_EQ(metric.compute(), 78.0 / (3 * kManyRanks));
  });
}

TEST(GlooMesh, IsConnectedOnlyWhenATensorOnTheCpuTravels) {
  on_ranks(3, [](Group group) {
    training::Accelerator accelerator({.device = device(), .group = group});
    data::DataLoader loader(data::TensorDataset({zeros({6, 4})}), {.batch_size = 2});
    accelerator.prepare("loader", loader);
    nn::Sequential model = small_net(0, true);
    optim::AdamW adam(model.parameters());
    if (device().is_cuda()) {
      accelerator.prepare("model", model);
      accelerator.prepare("adam", adam);
      accelerator.backward(model(loader.next()[0]).sum());
      accelerator.step(adam);
    }
    training::Metric metric(group);
    accelerator.prepare("metric", metric);
    metric.add(group.rank());
    EXPECT_EQ(metric.compute(), 1);
    EXPECT_EQ(group.broadcast_bytes(std::to_string(group.rank()), 2), "2");
    accelerator.load_state(accelerator.save_state(shared_folder()));

    const int64_t before = count_entries("/proc/self/fd");
    group.all_reduce(zeros({1}));
    EXPECT_GE(count_entries("/proc/self/fd"), before + 2);
    group.barrier();  // before which no rank closes its connections
  });
}

}  // namespace
}  // namespace lockstep::test
