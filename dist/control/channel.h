#pragma once

// When one rank fails, the others see only a closed socket or a timeout, and soon fail in turn. The control
// channel lets them all name the rank that failed first. It also carries the small messages by which ranks
// check that they are making the same collective call.
//
// Invariant: a group breaks once, for one cause. A rank sends that cause to all others before it throws, so
// its own exit is never taken for the cause.
//
// Example: rank 2 of 3 hangs in its data loader. Rank 0 times out in its 8th call and sends `Probe`. The
// channels' threads answer with the calls made: 8 on rank 1, and 7 on rank 2. Rank 0 sends `Failure` with
// "rank 2 stalled", and every rank throws that at its next collective.

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include <lockstep/dist/control/job.h>
#include <lockstep/dist/control/link.h>

namespace lockstep::detail {

/// A link to every other rank, and a thread that serves them while the caller computes. Safe from any thread.
class Channel {
 public:
  struct Call {
    std::string action;
    std::string payload;
  };

  explicit Channel(Job job);
  ~Channel();

  const Job& job() const { return job_; }
  void attach(int rank, Link link);
  /// This rank's address, as the others reach it.
  std::string host() const;

  /// Collective: every rank's call, by rank.
  std::vector<Call> exchange(const Call& call, dist::Seconds timeout);
  /// Counts a call that goes through a transport. Whoever has made the fewest is the one the rest wait for.
  void count_call();
  /// Counts a transfer that the CPU transport has completed.
  void count_transfer();

  bool is_broken() const { return broken_; }
  /// Throws `CommunicationError` if the group is broken.
  void check(const std::string& during = {}) const;
  /// Breaks the group, unless it is broken already. `culprit` is -1 if no rank is known to be at fault.
  void break_group(const std::string& cause, int culprit);
  /// Asks the other ranks how far they are, breaks the group and throws.
  [[noreturn]] void investigate(const std::string& during);
  /// For a transport whose waits have to be ended from outside. `handler` runs at every `Clock::kTick`, and
  /// as soon as the group breaks, on any thread. It may not call the channel.
  void supervise_with(std::function<void(bool is_broken)> handler);

  /// Tells the others that this rank makes no more calls.
  void say_goodbye();
  /// Waits until the others have all that this rank sent them: closing a connection can discard data.
  void await_release();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Peer {
    Link link;
    std::deque<Call> calls;
    std::optional<int64_t> progress;       ///< from its answer to a probe, or its goodbye
    std::optional<int64_t> awaited_count;  ///< it is leaving, once this rank has finished so many transfers
    bool left = false;
    bool released_us = false;
  };

  void serve();
  void wake() const;
  // These need the lock.
  void read_from(int rank);
  void handle(int rank, Message message);
  void send(Peer& peer, const Message& message);
  void send_to_all(const Message& message);
  std::vector<int> ranks_where(const std::function<bool(const Peer&)>& holds) const;
  /// Breaks the group if a rank left with fewer calls than this one has made, and sends `Release` when due.
  void check_departed_ranks();
  void break_if_a_rank_died();
  void break_group_locked(const std::string& cause, int culprit);
  /// Probes all ranks, and breaks the group. `late` are those whose call has not arrived.
  void find_culprit(Lock& lock, const std::vector<int>& late, dist::Seconds timeout);
  [[noreturn]] void throw_failure(const std::string& during) const;

  const Job job_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Peer> peers_;  ///< by rank; this rank's own is unused
  int64_t calls_ = 0;
  int64_t transfers_ = 0;
  std::optional<int> first_dead_;
  Deadline grace_ends_ = Deadline::max();  ///< when `first_dead_` breaks the group at the latest
  std::atomic<bool> broken_ = false;
  std::string cause_;
  mutable std::string error_;  ///< as it was first thrown
  std::function<void(bool)> supervise_;
  std::string host_;
  bool closing_ = false;
  FileDescriptor wakeup_;
  std::thread thread_;
};

}  // namespace lockstep::detail
