#pragma once

#include <deque>
#include <mutex>
#include <thread>

#include <lockstep/dist/control/socket.h>
#include <lockstep/training/tracking/child_process.h>
#include <lockstep/training/wandb_tracker.h>

namespace lockstep::detail {

/// Runs wandb_child.py, and delivers messages to it without ever waiting for it.
///
/// A record goes straight into the socket, where it survives a kill of this process. What does not fit there
/// waits in a bounded backlog, which a thread sends as room appears. The child answers each record, and a
/// record is lost unless the answer is "ok". So if 100 are logged, a full backlog drops 10, and the child
/// dies after taking 60, then 40 are lost.
///
/// The backlog drops its oldest records first, because W&B takes the last value of a name as the run's
/// result.
class WandbLink {
 public:
  /// Sends `start_message`, and throws unless the child answers that it is ready.
  WandbLink(const training::WandbOptions& options, const std::string& start_message);
  WandbLink(const WandbLink&) = delete;
  WandbLink& operator=(const WandbLink&) = delete;
  ~WandbLink();

  void send(std::string record);
  /// Sends the last message and waits, for `finish_timeout` at most, until the child is gone. Returns how
  /// many records were lost. Call it once.
  int64_t finish(std::string finish_message);

 private:
  enum class Phase {
    Starting,  ///< the child has not said "ready"
    Running,   ///< it takes records
    Finished,  ///< it has finished the run, and is about to exit
  };

  void serve();
  /// Waits a moment for the socket, and then sends and reads what it can. False once the child has closed it.
  bool exchange();

  // These need `mutex_`.
  void enqueue(std::string message);
  void send_backlog();
  bool read_answers();
  void take_answer(const std::string& answer);
  /// Drops the oldest waiting records until `bytes` more fit. False, with none dropped, if they never would.
  bool make_room(size_t bytes);
  /// Cuts the backlog down to a message that is half sent, the newest small records, and the last message,
  /// which finishes the run.
  void keep_only_last_records();
  /// Says `trouble` unless it is `said` already.
  static void say_once(bool& said, const std::string& trouble);

  const std::chrono::duration<double> finish_timeout_;
  ChildProcess child_;

  std::mutex mutex_;
  Phase phase_ = Phase::Starting;
  bool child_is_gone_ = false;
  std::string failure_;  ///< why the child gave up, in its own words
  std::deque<std::string> backlog_;
  size_t backlog_bytes_ = 0;
  size_t sent_of_first_ = 0;
  std::string partial_answer_;
  int64_t logged_ = 0;
  int64_t taken_ = 0;
  int64_t unanswered_ = 0;
  Deadline answer_due_ = Deadline::max();  ///< after which the child counts as stalled
  Deadline backlog_due_ = Deadline::max();
  Deadline finish_due_ = Deadline::max();
  bool said_behind_ = false;
  bool said_refused_ = false;
  std::thread thread_;
};

}  // namespace lockstep::detail
