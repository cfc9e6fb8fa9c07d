#pragma once

#include <atomic>
#include <thread>

#include <lockstep/dist/transport/nccl/communicator.h>

namespace lockstep::detail {

/// Ends a collective that hangs while the program's own thread is blocked inside CUDA, as in a launch on a
/// full queue, and so cannot poll. Each step is for when the one before is blocked too:
///
/// 1. A thread asks CUDA how far the collectives are, and aborts them if they are overdue.
/// 2. If that thread gets no answer, a second one has them aborted at their deadline without asking CUDA.
/// 3. If even the abort does not return, the second thread says so and ends the process. It makes no call of
///    CUDA or NCCL itself and takes none of the communicator's locks, so nothing can block it.
class Watchdog {
 public:
  Watchdog(Communicator& communicator, const Group& group, Device device);

 private:
  void supervise(const std::stop_token& stop, Device device);
  void stand_by(const std::stop_token& stop, int rank, dist::Seconds timeout);

  Communicator& communicator_;
  std::atomic<int64_t> rounds_ = 0;  ///< that the supervisor has completed
  std::jthread last_resort_;         ///< declared first, so that it still runs while the supervisor is joined
  std::jthread supervisor_;
};

}  // namespace lockstep::detail
