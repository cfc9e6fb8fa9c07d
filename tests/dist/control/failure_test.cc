// A rank dies, stalls, leaves or never starts, and all the others name it.
#include <csignal>
#include <thread>

#include <unistd.h>

#include <lockstep/dist/control/progress.h>
#include <lockstep/dist/control/topology.h>
#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/runtime/fail.h>

#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

using detail::concat;
using dist::ProcessGroup;
using dist::Seconds;

constexpr Seconds kShort{1.5};

/// `action` throws a `CommunicationError` that starts with `cause`.
Verdict breaks(const std::function<void()>& action, const std::string& cause) {
  try {
    action();
  } catch (const dist::CommunicationError& error) {
    return throws([&] { throw error; }, {"^" + cause});
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

/// Made only once all processes are up, which may take longer than its timeout.
ProcessGroup impatient_group() {
  const ProcessGroup patient = dist::init_process_group();
  ProcessGroup group = dist::init_process_group({.timeout = kShort});
  group.all_reduce(zeros({1}));  // connects Gloo
  return group;
}

void stay_busy() {
  while (true) pause();
}

void reduce_forever(const ProcessGroup& group, const Tensor& x) {
  while (true) {
    group.all_reduce(x);
    synchronize(x.device());
  }
}

TEST(Failure, AKilledRankIsNamedByEverySurvivorAndByEveryLaterCall) {
  for (const int victim : {0, 2}) {
    const auto body = [&](int rank) {
      const ProcessGroup group = dist::init_process_group();
      const Tensor x = zeros({4}, on_device());
      const std::string cause = concat("rank ", victim, " died");
      const auto train = [&] {
        group.all_reduce(x);
        synchronize(device());
        if (rank == victim) raise(SIGKILL);
        reduce_forever(group, x);
      };
      EXPECT_TRUE(breaks(train, cause));
      EXPECT_TRUE(breaks([&] { group.barrier(); }, cause));
      EXPECT_TRUE(breaks([&] { group.impl().check(); }, cause));
    };
    on_processes(3, body, victim);
  }
}

TEST(Failure, ARankThatLeavesEarlyIsNamed) {
  on_processes(3, [](int rank) {
    const ProcessGroup group = dist::init_process_group();
    if (rank == 1) return;
    EXPECT_TRUE(breaks([&] { group.all_reduce(zeros({4}, on_device())); }, "rank 1 left the group"));
  });
}

/// Nothing here depends on the device under test, so these run only once.
class FailureOverGloo : public testing::Test {
  void SetUp() override {
    if (device().is_cuda()) GTEST_SKIP() << "it uses no GPU";
  }
};

TEST_F(FailureOverGloo, ARankKilledDuringATransferIsNamedAndRaisesNoSigpipe) {
  const auto body = [](int rank) {
    const ProcessGroup group = dist::init_process_group();
    const Tensor x = zeros({4 << 20});
    const auto transfer = [&] {
      group.barrier();
      for (int i = 0; i < 20; ++i) {
        group.impl().start_all_reduce(x);
        if (rank != 1 || i != 1) continue;
        group.impl().join();
        group.impl().start_all_reduce(x);
        std::this_thread::sleep_for(std::chrono::milliseconds(3));
        raise(SIGKILL);
      }
      group.impl().join();
    };
    EXPECT_TRUE(breaks(transfer, "rank 1 died"));
  };
  on_processes(3, body, 1);
}

TEST_F(FailureOverGloo, ASurvivorThatExitsFirstIsNotBlamed) {
  const auto body = [](int rank) {
    const ProcessGroup group = dist::init_process_group();
    const auto wait = [&] {
      const pid_t first = std::stoi(group.impl().agree("a test", concat(getpid())).front().payload);
      if (rank == 2) raise(SIGKILL);
      // Rank 1 looks only when both of the others are gone.
      while (rank == 1 && kill(first, 0) == 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));
      group.barrier();
    };
    EXPECT_TRUE(breaks(wait, "rank 2 died"));
  };
  on_processes(3, body, 2);
}

TEST_F(FailureOverGloo, ABusyRankIsNamedAndLearnsOfItItself) {
  on_processes(3, [](int rank) {
    const ProcessGroup group = dist::init_process_group();
    const auto wait = [&] {
      if (rank != 1) group.barrier(rank == 0 ? kShort : Seconds(1000));
      for (; true; std::this_thread::sleep_for(std::chrono::milliseconds(5))) group.impl().check();
    };
    EXPECT_TRUE(breaks(wait, "rank 1 stalled: alive, but busy"));
  });
}

TEST_F(FailureOverGloo, AStoppedRankIsNamed) {
  const auto body = [](int rank) {
    const ProcessGroup group = dist::init_process_group();
    if (rank == 0) raise(SIGSTOP);
    EXPECT_TRUE(breaks([&] { group.barrier(kShort); }, "rank 0 stalled"));
  };
  on_processes(3, body, 0);
}

TEST_F(FailureOverGloo, ARankThatWaitsForAStalledOneIsNotBlamed) {
  // Rank 2 never starts its bucket. Rank 1 waits for the bucket, and rank 0 for rank 1.
  const auto body = [](int rank) {
    const ProcessGroup group = impatient_group();
    if (rank == 2) stay_busy();
    const auto step = [&] {
      group.impl().start_all_reduce(zeros({1000}));
      if (rank == 1) group.impl().join();
      group.barrier();
    };
    EXPECT_TRUE(breaks(step, "rank 2 stalled"));
  };
  on_processes(3, body, 2);
}

TEST_F(FailureOverGloo, ABarrierWithALongerTimeoutWaitsForWorkThatOneRankDoesAlone) {
  on_processes(2, [](int rank) {
    const ProcessGroup group = impatient_group();
    if (rank == 0) std::this_thread::sleep_for(kShort * 1.2);
    EXPECT_NO_THROW(group.barrier(Seconds(1000)));
  });
}

TEST_F(FailureOverGloo, ARankThatAbandonsItsWorkTellsTheOthersWhy) {
  on_ranks(3, [](const ProcessGroup& group) {
    group.all_reduce(zeros({1}));  // connects Gloo
    const auto step = [&] {
      // Rank 0's transfer cannot finish, since rank 2 never starts it, so `abandon` has to stop it.
      if (group.rank() != 2) group.impl().start_all_reduce(zeros({1000}));
      group.impl().agree("a test");
      if (group.rank() == 0) group.impl().abandon("out of memory");
      group.impl().join();
      group.barrier();
    };
    EXPECT_TRUE(breaks(step, "rank 0 gave up in the middle of a collective call: out of memory"));
  });
}

// Of 13 ranks, not all are peers. Rank 8 relays the calls of ranks 9 to 12, and rank 0 those of all.
constexpr int kRelayingRanks = 13;

TEST_F(FailureOverGloo, AKilledRelayIsNamedByRanksThatHaveNoLinkToIt) {
  for (const int victim : {0, 8}) {
    const auto body = [&](int rank) {
      const ProcessGroup group = dist::init_process_group();
      const auto train = [&] {
        group.all_reduce(zeros({100}));
        if (rank == victim) raise(SIGKILL);
        reduce_forever(group, zeros({100}));
      };
      EXPECT_TRUE(breaks(train, concat("rank ", victim, " died")));
    };
    on_processes(kRelayingRanks, body, victim);
  }
}

TEST_F(FailureOverGloo, AStoppedRelayIsNamedAndThoseBehindItAreNot) {
  const auto body = [](int rank) {
    const ProcessGroup group = dist::init_process_group();
    if (rank == 8) raise(SIGSTOP);
    // Only rank 1 runs out of time, and it has no link to rank 8.
    EXPECT_TRUE(
        breaks([&] { group.barrier(rank == 1 ? kShort : Seconds(1000)); }, "rank 8 stalled: no answer"));
  };
  on_processes(kRelayingRanks, body, 8);
}

TEST_F(FailureOverGloo, BusyRanksAreNamedAndTheRelaysThatWaitForThemAreNot) {
  on_processes(kRelayingRanks, [](int rank) {
    const ProcessGroup group = dist::init_process_group();
    const auto wait = [&] {
      if (rank != 7 && rank != 10) group.barrier(rank == 1 ? kShort : Seconds(1000));
      for (; true; std::this_thread::sleep_for(std::chrono::milliseconds(5))) group.impl().check();
    };
    EXPECT_TRUE(breaks(wait, "ranks 7 and 10 stalled: alive, but busy"));
  });
}

TEST_F(FailureOverGloo, ARelayThatLeavesEarlyIsNamedByAll) {
  on_processes(kRelayingRanks, [](int rank) {
    const ProcessGroup group = dist::init_process_group();
    if (rank == 8) return;
    EXPECT_TRUE(breaks([&] { group.barrier(); }, "rank 8 left the group"));
  });
}

TEST_F(FailureOverGloo, SeveralRanksThatLeaveAreNamedTogether) {
  on_processes(kRelayingRanks, [](int rank) {
    const ProcessGroup all = dist::init_process_group();
    std::optional<ProcessGroup> group = dist::init_process_group();
    if (rank >= 8) group.reset();
    all.barrier();
    if (group) {
      EXPECT_TRUE(breaks([&] { group->barrier(); }, "ranks 8 to 12 left the group"));
    }
  });
}

TEST(ProgressTable, BlamesNoRankThatOnlyDepartedPeersCouldSpeakFor) {
  // All ranks have finished their 5 calls and left, but for rank 2, which is stopped, and rank 3, which waits
  // for it.
  detail::ProgressTable table(20);
  table.add(3, {.calls = 5, .agreements = 5});
  for (const int peer : detail::peers_of(3, 20)) {
    if (peer != 2) table.add(peer, {.calls = 5, .has_left = true});
  }
  EXPECT_TRUE(table.explain(3, kShort).cause.starts_with("rank 2 stalled: no answer"));
}

TEST_F(FailureOverGloo, RanksThatNeverStartAreNamed) {
  on_processes(3, [](int rank) {
    const ProcessGroup all_are_up = dist::init_process_group();
    // Only rank 2 runs out of time, and it has to ask rank 0 who is missing.
    const auto start = [&] {
      dist::init_process_group({.timeout = rank == 2 ? kShort : Seconds(1000), .world_size = 5});
    };
    EXPECT_TRUE(breaks(start, "ranks 3 and 4 never started"));
  });
}

TEST_F(FailureOverGloo, ASourceThatLeavesAtOnceLosesNoData) {
  on_processes(3, [](int rank) {
    for (int round = 0; round < 3; ++round) {
      const Tensor x = full({1 << 20}, rank + 1.0);
      dist::init_process_group().broadcast(x, round);
      EXPECT_EQ(x.amin().item(), round + 1);
      EXPECT_EQ(x.amax().item(), round + 1);
    }
  });
}

}  // namespace
}  // namespace lockstep::test
