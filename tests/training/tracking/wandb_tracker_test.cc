// WandbTracker's side of the link, with shell scripts in place of Python. tests/wandb/ has the real package.

#include <algorithm>
#include <fstream>

#include <sys/wait.h>

#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

using namespace std::chrono_literals;
using training::WandbTracker;

/// Reads the script and the first message, and says that it is ready.
constexpr const char* kStandInStarts =
    "while IFS= read -r line; do case $line in '[{\"finish_timeout'*) break; esac; done; echo ready >&0\n";

std::filesystem::path stand_in(const std::string& script) {
  const std::filesystem::path path = std::filesystem::path(shared_folder()) / "python";
  std::ofstream(path) << "#!/bin/sh\n" << script;
  permissions(path, std::filesystem::perms::owner_all);
  return path;
}

std::string said_during(const std::function<void()>& action) {
  testing::internal::CaptureStderr();
  EXPECT_NO_THROW(action());
  return testing::internal::GetCapturedStderr();
}

bool has_no_child() { return waitpid(-1, nullptr, WNOHANG) < 0 && errno == ECHILD; }

TEST(WandbTracker, RefusesBadOptions) {
  EXPECT_TRUE(throws([] { WandbTracker({.mode = "on"}); }, {"^WandbTracker", "'on'", "offline"}));
  EXPECT_TRUE(throws([] { WandbTracker({.start_timeout = 0s}); }, {"start_timeout"}));
  EXPECT_TRUE(throws([] { WandbTracker({.finish_timeout = 1s * kInf}); }, {"finish_timeout"}));
}

TEST(WandbTracker, OneThatCannotStartIsNotPrepared) {
  training::Accelerator accelerator({.device = device()});
  WandbTracker tracker({.python = "no-such-python"});
  EXPECT_TRUE(throws([&] { accelerator.prepare("log", tracker); }, {"no-such-python"}));
  training::JsonLinesTracker local(shared_folder());
  EXPECT_NO_THROW(accelerator.prepare("log", local));
}

TEST(WandbTracker, AChildThatDoesNotStartIsAnErrorAndLeavesNothing) {
  const int64_t descriptors = count_entries("/proc/self/fd");
  EXPECT_TRUE(throws([] { WandbTracker({.python = "no-such-python"}).start(); },
                     {"^WandbTracker", "'no-such-python'", "No such file", "PATH"}));
  EXPECT_TRUE(throws([] { WandbTracker({.python = stand_in("exit 3")}).start(); }, {"status 3"}));
  EXPECT_TRUE(
      throws([] { WandbTracker({.python = stand_in("echo failed no login >&0")}).log(0, {{"a", 1}}); },
             {"^WandbTracker: no login"}));
  EXPECT_TRUE(
      throws([] { WandbTracker({.python = stand_in("exec sleep 60"), .start_timeout = 50ms}).start(); },
             {"not ready after 0.05 s", "start_timeout"}));
  EXPECT_TRUE(has_no_child());
  EXPECT_EQ(count_entries("/proc/self/fd"), descriptors);
}

TEST(WandbTracker, PrepareStartsItOnRank0Alone) {
  on_ranks(2, [](const dist::ProcessGroup& group) {
    training::Accelerator accelerator({.device = device(), .group = group});
    WandbTracker tracker({.python = "no-such-python"});
    const auto prepare = [&] { accelerator.prepare("wandb", tracker); };
    EXPECT_EQ(static_cast<bool>(throws(prepare, {"no-such-python"})), group.rank() == 0);
    EXPECT_EQ(tracker.finish(), 0);
  });
}

TEST(WandbTracker, CountsRefusedRecordsAndSaysWhyOnce) {
  WandbTracker tracker(
      {.python = stand_in(std::string(kStandInStarts) + "while read -r line; do case $line in\n"
                                                        "*'\"finish\"'*) echo finished >&0; exit;;\n"
                                                        "*bad*) echo refused it is bad >&0;;\n"
                                                        "*) echo ok >&0; esac; done")});
  // More than the socket holds, so that the backlog is used.
  EXPECT_EQ(said_during([&] {
              for (int step = 0; step < 600; ++step)
                tracker.log(step, {{step % 200 == 0 ? "bad" : "good", 1}});
              EXPECT_EQ(tracker.finish(), 3);
            }),
            "lockstep: W&B refused a record: it is bad; the program goes on, and counts what is lost\n"
            "lockstep: 3 of 600 records did not reach W&B\n");
  EXPECT_EQ(tracker.finish(), 3);
  EXPECT_TRUE(throws([&] { tracker.log(600, {{"good", 1}}); }, {"has finished"}));
}

TEST(WandbTracker, ADeadChildIsReportedOnceAndRaisesNoSigpipe) {
  WandbTracker tracker(
      {.python = stand_in(std::string(kStandInStarts) + "read -r line; echo ok >&0; kill -9 $$")});
  EXPECT_EQ(said_during([&] {
              for (int step = 0; step < 1000; ++step) tracker.log(step, {{"loss", 1}});
              tracker.finish();
            }),
            "lockstep: W&B's process was killed by signal 9; the program goes on without it\n"
            "lockstep: 999 of 1000 records did not reach W&B\n");
  EXPECT_TRUE(has_no_child());
}

TEST(WandbTracker, AStalledChildBlocksNothingAndIsKilledAtTheDeadline) {
  WandbTracker tracker(
      {.python = stand_in(std::string(kStandInStarts) + "exec sleep 60"), .finish_timeout = 200ms});
  const auto start = std::chrono::steady_clock::now();
  const std::string said = said_during([&] {
    for (int step = 0; step < 1000; ++step) tracker.log(step, {{"loss", 1}});
    EXPECT_EQ(tracker.finish(), 1000);
  });
  EXPECT_LT(std::chrono::steady_clock::now() - start, 20s);
  EXPECT_NE(said.find("did not finish the run within 0.2 s"), std::string::npos) << said;
  EXPECT_TRUE(has_no_child());
}

TEST(WandbTracker, TheLastRecordsOutliveAFullBacklogAndTheDeadline) {
  const std::filesystem::path go = std::filesystem::path(shared_folder()) / "go";
  const std::filesystem::path result = std::filesystem::path(shared_folder()) / "result";
  // It reads nothing until halfway through `finish_timeout`, and then stores the record that has a result.
  const std::string script = detail::concat(kStandInStarts, "until [ -e ", go, " ]; do sleep 0.05; done\n",
                                            "sleep 2.3; exec grep -a -m1 result >", result);
  WandbTracker tracker({.python = stand_in(script), .finish_timeout = 4s});
  said_during([&] {
    // The texts leave less than 1 MiB of the backlog free, and the numbers fill the rest.
    for (int step = 0; step < 65; ++step) tracker.log_text(step, "text", std::string(1 << 20, 'x'));
    for (int step = 0; step < 20000; ++step) tracker.log(step, {{"loss", 1}});
    tracker.log(20000, {{"result_of_the_run", 7}});
    tracker.log_text(20000, "text", std::string(1 << 20, 'x'));
    std::ofstream(go).close();
    tracker.finish();
  });
  std::string line;
  std::getline(std::ifstream(result), line);
  EXPECT_TRUE(line.ends_with(R"({"result_of_the_run":7.0}])")) << line;
}

TEST(WandbTracker, ItsStateIsTheRunsIdAndNeedsNoChild) {
  unsetenv("WANDB_RUN_ID");
  WandbTracker first({.python = "no-such-python"});
  WandbTracker second({.python = "no-such-python"});
  EXPECT_FALSE(identical(first.state_dict(), second.state_dict()));
  second.load_state_dict(first.state_dict());
  EXPECT_TRUE(identical(first.state_dict(), second.state_dict()));
  EXPECT_TRUE(throws([&] { second.load_state_dict({{"bytes", tensor(1)}}); }, {"no run id", "another kind"}));

  setenv("WANDB_RUN_ID", "id", 1);
  second.load_state_dict(first.state_dict());
  unsetenv("WANDB_RUN_ID");
  EXPECT_TRUE(equals(second.state_dict().at("run_id"), {'i', 'd'}));
}

}  // namespace
}  // namespace lockstep::test
