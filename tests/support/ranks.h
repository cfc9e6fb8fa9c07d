// Tests with several processes, over loopback.
#pragma once

#include <functional>

#include <lockstep/dist/process_group.h>

namespace lockstep::test {

/// Runs `body` on each of `world_size` new processes, which start the current test again and skip all but
/// this call. An expectation that fails on any rank fails the test, and so does an exception, a crash or a
/// hang. In `body`, `device()` is the rank's own. The test is skipped, with the reason, if there are too few
/// GPUs, unless LOCKSTEP_TEST_SHARE_GPU=1 puts all ranks on the first. With `world_size` 1 it simply calls
/// `body`.
void on_ranks(int world_size, const std::function<void(const dist::ProcessGroup& group)>& body);

/// Like `on_ranks`, with the environment that a launcher would set but no group yet. The `victim` may end in
/// any way, and is killed once the others are done.
void on_processes(int world_size, const std::function<void(int rank)>& body, std::optional<int> victim = {});

/// Whether this process is a rank, on its way to its call. Set-up that writes to `shared_folder()`, and
/// checks between two calls, belong under `if (!is_rank())`.
bool is_rank();

/// An empty folder that belongs to the current test, is the same on all its ranks, and is removed after it.
std::string shared_folder();

/// For `main`, after each test.
void forget_ranks();

/// Of "/proc/self/fd" or "/proc/self/task", it counts the open descriptors or the threads.
int64_t count_entries(const char* folder);

}  // namespace lockstep::test
