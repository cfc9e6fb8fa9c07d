#pragma once

// The control channel carries the small messages by which the ranks check that they are making the same
// collective call. Each rank's call goes up the tree of topology.h, is merged on the way, and the outcome
// comes back down. So a rank handles at most log2(N) messages in each direction.
//
// When one rank fails, the others see only a closed socket or a timeout, and soon fail in turn. The channel
// lets them all name the rank that failed first.
//
// Invariant: a group breaks once, for one cause. A rank sends that cause to all its peers before it throws,
// and so does each that hears it. So the cause goes round a dead rank, and no later exit is taken for it.
//
// Example: rank 4 of 256 is killed. Its 15 peers see their links close, and send `Failure` with "rank 4
// died". Ranks 5 to 7, whose calls it relayed, are among them; any other rank hears it within four more hops.

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include <lockstep/dist/control/calls.h>
#include <lockstep/dist/control/progress.h>

namespace lockstep::detail {

/// What a rank has sent and received over the channel, taken together.
struct ControlTraffic {
  int64_t messages = 0;
  int64_t bytes = 0;
};

/// A link to each peer, and a thread that serves them while the caller computes. Safe from any thread.
class Channel {
 public:
  explicit Channel(Job job);
  ~Channel();

  const Job& job() const { return job_; }
  void attach(int peer, Link link);
  ControlTraffic traffic() const;

  /// Collective: the calls of all ranks.
  Calls exchange(const std::string& action, const std::string& payload, dist::Seconds timeout,
                 const Merge& merge = {});
  /// Collective, after an `exchange` that has announced it: gives each peer its note, and returns theirs.
  std::map<int, std::string> exchange_with_peers(const std::string& action,
                                                 const std::map<int, std::string>& notes);
  /// Counts a call that goes through a transport. Whoever has made the fewest is the one the rest wait for.
  void count_call();
  /// Counts a transfer that the CPU transport has completed.
  void count_transfer();

  bool is_broken() const { return broken_; }
  /// What broke the group.
  Failure failure() const;
  /// Throws `CommunicationError` if the group is broken.
  void check(const std::string& during = {}) const;
  /// Breaks the group, unless it is broken already.
  void break_group(const Failure& failure);
  /// Asks the other ranks how far they are, breaks the group and throws.
  [[noreturn]] void investigate(const std::string& during);
  /// For a transport whose waits have to be ended from outside. `handler` runs at every `Clock::kTick`, and
  /// as soon as the group breaks, on any thread. It may not call the channel.
  void supervise_with(std::function<void(bool is_broken)> handler);

  /// Tells the peers that this rank makes no more calls.
  void say_goodbye();
  /// Waits until the peers have all that this rank sent them: closing a connection can discard data.
  void await_release();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Peer {
    Link link;
    Calls calls;                           ///< of its subtree, if it is a child and they have come
    std::optional<std::string> note;       ///< for `exchange_with_peers`
    std::optional<int64_t> left_after;     ///< the calls that it had made when it said goodbye
    std::optional<int64_t> awaited_count;  ///< it is leaving, once this rank has finished so many transfers
    bool released_us = false;
  };
  using PeerTest = std::function<bool(int rank, const Peer& peer)>;

  void serve();
  void wake() const;

  // The rest need the lock.
  void read_from(int rank);
  void handle(int rank, Message message);
  void send(int rank, const Message& message);
  void send_to_peers(const Message& message);
  std::vector<int> peers_where(const PeerTest& holds) const;

  void begin_agreement(const std::string& action);
  /// Sends this subtree's calls on, if this rank's and all its children's are there.
  void pass_up();
  void pass_down(Message outcome);
  /// Waits until no peer `is_awaited`. If that fails, it finds out why and throws.
  void await(Lock& lock, const std::string& action, dist::Seconds timeout, const PeerTest& is_awaited);

  /// Starts an inquiry if a peer left with fewer calls than this rank has made, and sends `Release` when due.
  void check_departed_ranks();
  void break_if_a_peer_died();
  Message failure_message() const;
  void break_group_locked(const Failure& failure);
  /// Asks all ranks how far they are. The channel's thread breaks the group once it has their answers.
  void start_inquiry(dist::Seconds timeout);
  /// Adds this rank's rows to `progress_table_`, sends the table's news if they are due, and ends this rank's
  /// inquiry if it can.
  void report_progress();
  /// Starts an inquiry, and waits for the group to break.
  void find_culprit(Lock& lock, dist::Seconds timeout);
  [[noreturn]] void throw_failure(const std::string& during) const;

  const Job job_;
  const std::vector<int> children_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, Peer> peers_;  ///< by rank
  ControlTraffic traffic_;

  Progress progress_;
  int64_t transfers_ = 0;
  int64_t outcomes_ = 0;         ///< the calls of `exchange` that have ended here
  int64_t others_outcomes_ = 0;  ///< the most that any rank had, of those that have sent `Failure`
  // Of the `exchange` at hand.
  Calls own_call_;  ///< until it is passed up
  Merge merge_;
  Calls outcome_;

  std::optional<int> first_dead_;
  Deadline grace_ends_ = Deadline::max();  ///< when `first_dead_` breaks the group at the latest
  ProgressTable progress_table_;           ///< empty until some rank starts an inquiry
  Deadline last_news_ = {};                ///< when this rank last had new rows to send
  std::optional<dist::Seconds> inquiry_;   ///< set if this rank has started one, to the timeout that ran out
  std::atomic<bool> broken_ = false;
  Failure failure_;
  mutable std::string error_;  ///< as it was first thrown
  std::function<void(bool)> supervise_;

  bool closing_ = false;
  FileDescriptor wakeup_;
  std::thread thread_;
};

}  // namespace lockstep::detail
