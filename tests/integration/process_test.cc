// What happens to the process around the library: forks, suspensions, few descriptors and closed streams.

#include <csignal>
#include <fstream>
#include <thread>

#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <lockstep/dist/transport/group.h>

#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

class Process : public testing::Test {
 protected:
  void SetUp() override {
    if (device().is_cuda()) GTEST_SKIP() << "it uses no GPU";
  }

  /// Whether `work` returns true in a child of `fork`, and does not hang.
  static bool succeeds_in_child(const std::function<bool()>& work) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(120);
      try {
        _exit(work() ? 0 : 1);
      } catch (...) {
        _exit(2);
      }
    }
    int status = -1;
    waitpid(child, &status, 0);
    return status == 0;
  }

  static int open_sockets() {
    int count = 0;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd"))
      count += is_socket(entry.path()) ? 1 : 0;
    return count;
  }
};

TEST_F(Process, AForkedChildComputesOnThreadedOpsAndGoesOnLoading) {
  const int threads = get_num_threads();
  set_num_threads(2);
  const Tensor a = ones({256, 256});
  matmul(a, a);
  auto loader = std::make_unique<data::DataLoader>(data::TensorDataset({arange(99)}),
                                                   data::DataLoaderOptions{.num_workers = 2});
  loader->next();
  EXPECT_TRUE(succeeds_in_child([&] { return matmul(a, a).mean().item() == 256; }));
  EXPECT_TRUE(succeeds_in_child([&] {
    int64_t sum = 0;
    for (int i = 1; i <= 50; ++i) sum += loader->next()[0].item<int64_t>();
    loader.reset();
    return sum == 50 * 51 / 2;
  }));
  EXPECT_TRUE(succeeds_in_child([&] {
    loader.reset();
    return true;
  }));
  set_num_threads(threads);
}

TEST_F(Process, AForkedChildIsNoRankAndHoldsNoneOfTheGroupsSockets) {
  on_processes(2, [](int /*rank*/) {
    const int before = open_sockets();
    std::optional group = dist::init_process_group();
    EXPECT_GT(open_sockets(), before);
    EXPECT_TRUE(succeeds_in_child([&] {
      const bool is_refused = throws([&] { group->barrier(); }, {"child of fork"});
      group.reset();
      return is_refused && open_sockets() == before;
    }));
    const Tensor x = ones({1});
    group->all_reduce(x);
    EXPECT_TRUE(equals(x, {2}));
  });
}

TEST_F(Process, AJobThatIsSuspendedPastItsTimeoutGoesOn) {
  on_processes(2, [](int rank) {
    const dist::ProcessGroup patient = dist::init_process_group();
    const dist::ProcessGroup group = dist::init_process_group({.timeout = dist::Seconds(2)});
    const std::vector<Tensor> ids = patient.all_gather(tensor(int64_t{getpid()}));
    const Tensor x = ones({1});
    // Rank 0 is stopped while it waits: first for rank 1's call, and then for its data.
    for (const bool in_transfer : {false, true}) {
      patient.barrier();
      if (rank == 1) {
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
        EXPECT_TRUE(succeeds_in_child([&] {
          for (In id : ids) kill(id.item<pid_t>(), SIGSTOP);
          std::this_thread::sleep_for(std::chrono::milliseconds(2500));
          for (In id : ids) kill(id.item<pid_t>(), SIGCONT);
          std::this_thread::sleep_for(std::chrono::milliseconds(100));
          return true;
        }));
      }
      if (!in_transfer) group.barrier();
      group.impl().start_all_reduce(x);
      group.impl().join();
    }
    EXPECT_TRUE(equals(x, {4}));
  });
}

TEST_F(Process, ALowLimitOnDescriptorsIsRaisedOrNamed) {
  on_processes(4, [](int /*rank*/) {
    const auto few = static_cast<rlim_t>(count_entries("/proc/self/fd") + 4);
    rlimit limit = {};
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = few;
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    dist::init_process_group().barrier();
    limit = {few, few};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    EXPECT_TRUE(throws([] { dist::init_process_group(); }, {"^init_process_group", "ulimit -n"}));
  });
}

TEST_F(Process, WhatIsPrintedToAClosedStreamDoesNotLandInALog) {
  const std::string folder = shared_folder();
  EXPECT_TRUE(succeeds_in_child([&] {
    close(STDERR_FILENO);
    training::JsonLinesTracker log(folder);
    log.log(1, {{"loss", 2}});
    training::ProgressBar(1).update();
    return true;
  }));
  std::stringstream text;
  text << std::ifstream(folder + "/metrics.jsonl").rdbuf();
  EXPECT_EQ(text.str(), "{\"step\":1,\"values\":{\"loss\":2.0}}\n");
}

TEST_F(Process, AnInterruptThatAnotherProgramSendsTwiceCountsOnce) {
  on_processes(1, [](int /*rank*/) {
    const training::Accelerator accelerator({.device = Device::cpu(), .catch_signals = true});
    const pid_t self = getpid();
    EXPECT_TRUE(succeeds_in_child([&] {
      kill(self, SIGINT);
      std::this_thread::sleep_for(std::chrono::milliseconds(10));  // or the system would merge the two
      return kill(self, SIGINT) == 0;
    }));
    EXPECT_TRUE(accelerator.should_stop());
  });
}

}  // namespace
}  // namespace lockstep::test
