#include <condition_variable>
#include <cstdlib>
#include <future>
#include <utility>

#include <unistd.h>

#include <lockstep/dist/control/signal_block.h>
#include <lockstep/dist/transport/nccl/watchdog.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

constexpr dist::Seconds kPeriod{0.05};
// A round takes microseconds, so a supervisor that has completed none for this long is blocked.
constexpr dist::Seconds kLongestRound{1};
// For finding the rank at fault and for NCCL's abort. They get the job's timeout on top of this.
constexpr dist::Seconds kLongestAbort{10};

// Sleeps for one period. Returns false, at once, when the thread is asked to stop.
bool rest(const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, kPeriod, [] { return false; });
  return !stop.stop_requested();
}

// Without destructors or stdio, whose locks a blocked thread may hold. The other ranks see this one die.
[[noreturn]] void end_process(int rank, dist::Seconds blocked) {
  const std::string message =
      concat("lockstep: rank ", rank, " has been blocked inside CUDA or NCCL for ",
             static_cast<int64_t>(blocked.count()),
             " s and its collectives cannot be aborted, so it exits; check the GPU and its driver, and "
             "restart from a checkpoint\n");
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, message.data(), message.size());
  std::_Exit(EXIT_FAILURE);
}

}  // namespace

Watchdog::Watchdog(Communicator& communicator, const Group& group, Device device)
    : communicator_(communicator) {
  const SignalBlock block;
  last_resort_ = std::jthread(std::bind_front(&Watchdog::stand_by, this), group.rank(), group.timeout());
  supervisor_ = std::jthread(std::bind_front(&Watchdog::supervise, this), device);
}

void Watchdog::supervise(const std::stop_token& stop, Device device) {
  cudaSetDevice(device.index());  // or the first query would make a context on GPU 0
  for (; rest(stop); ++rounds_) communicator_.supervise();
}

void Watchdog::stand_by(const std::stop_token& stop, int rank, dist::Seconds timeout) {
  // Counted in periods rather than read from a clock, so that a process that was paused is not taken for
  // blocked.
  dist::Seconds blocked{0};
  std::future<bool> aborting;
  for (int64_t seen = 0; rest(stop);) {
    const int64_t rounds = rounds_;
    blocked = std::exchange(seen, rounds) == rounds ? blocked + kPeriod : dist::Seconds(0);
    if (blocked > 2 * timeout + kLongestAbort) end_process(rank, blocked);
    const bool is_aborting =
        aborting.valid() && aborting.wait_for(dist::Seconds(0)) != std::future_status::ready;
    if (blocked > kLongestRound && !is_aborting)
      aborting = std::async(std::launch::async, &Communicator::abort_if_overdue, &communicator_);
  }
}

}  // namespace lockstep::detail
