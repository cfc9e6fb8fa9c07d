#pragma once

#include <deque>
#include <functional>
#include <mutex>

#include <nccl.h>

#include <lockstep/dist/transport/group.h>
#include <lockstep/kernels/cuda/runtime/stream.h>
#include <lockstep/kernels/cuda/runtime/watch.h>

namespace lockstep::detail {

/// A non-blocking NCCL communicator with a deadline, which NCCL itself lacks. It is aborted when its work
/// fails, takes too long, or is stranded by a broken group. Safe from any thread, if one at a time issues.
///
/// Any CUDA call can block behind a collective that never ends, until that is aborted. So this class makes no
/// CUDA call while it holds the mutex that an abort needs.
class Communicator final : public kernels::cuda::Watcher {
 public:
  using Call = std::function<ncclResult_t(ncclComm_t)>;

  explicit Communicator(Group& group) : group_(group) {}
  /// Collective. Start the `Watchdog` first, since the abort of a start that failed can block too.
  void connect(Device device);

  /// Makes a call that queues work on `stream`, and returns once it is there. `what` completes "during ...".
  void issue(const std::string& what, const kernels::cuda::Stream& stream, const Call& call);

  bool poll() override;
  /// A poll that keeps any failure for the next caller who can throw it.
  bool supervise() noexcept;
  /// The half of `supervise` that needs no CUDA call, and so takes work for unfinished until the other half
  /// has seen it end. Returns whether any is left.
  bool abort_if_overdue() noexcept;

  /// Lets the work finish and shuts down, or aborts if it cannot or `at_once`. The group is not used again.
  /// Returns the reason if work was lost and nobody has been told.
  std::exception_ptr close(bool at_once) noexcept;

 private:
  using Clock = std::chrono::steady_clock;

  struct Abort {
    void operator()(ncclComm_t handle) const { ncclCommAbort(handle); }
  };

  struct Work {
    std::string what;
    std::shared_ptr<const kernels::cuda::Event> end;  ///< null until it is recorded
  };

  void forget_finished_work() noexcept;

  // These need the lock.
  ncclResult_t state() const;
  [[noreturn]] void raise(ncclResult_t result, const std::string& what);
  void complete(ncclResult_t result, const std::string& what);
  void check_progress(const std::string& what, Clock::time_point since);
  void abort(const std::exception_ptr& reason) noexcept;
  void finalize() noexcept;

  Group& group_;
  /// Held during every NCCL call, since an abort is safe only while no other thread is in one.
  std::mutex mutex_;
  std::unique_ptr<ncclComm, Abort> handle_;
  std::deque<Work> unfinished_;
  Clock::time_point oldest_since_;  ///< when the first of those became the first
  std::optional<Clock::time_point> broken_since_;
  std::exception_ptr failure_;
  bool lost_work_ = false;
  bool reported_ = false;
};

}  // namespace lockstep::detail
