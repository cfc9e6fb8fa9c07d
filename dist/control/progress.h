#pragma once

// When a wait runs out, or a rank has left too early, the ranks find out who is holding them up. Each tells
// its peers how far it has got, and passes on what it hears, so the news goes round a rank that is stopped. A
// job does this at most once, since it ends with a broken group.
//
// Example: rank 2 of 3 hangs in its data loader, and rank 0 times out in its 8th call. The table fills with
// 8, 8 and 7 calls, so rank 2 is to blame. Had its process been stopped, its row would have stayed empty.

#include <functional>
#include <map>

#include <lockstep/dist/control/job.h>
#include <lockstep/dist/control/link.h>

namespace lockstep::detail {

/// How far a rank has got.
struct Progress {
  int64_t calls = 0;       ///< of any kind
  int64_t agreements = 0;  ///< those of them that went over the control channel
  bool has_left = false;   ///< such a row comes from a peer that has heard its goodbye
};

/// What breaks a group.
struct Failure {
  std::string cause;
  int culprit = -1;  ///< -1 if no rank is known to be at fault
};

class ProgressTable {
 public:
  explicit ProgressTable(int world_size) : world_size_(world_size) {}

  bool is_empty() const { return rows_.empty(); }
  /// A rank's first row stays, unless the new one says that it has left.
  void add(int rank, Progress progress);
  void add(const Message& news);
  bool has_news() const { return !news_.fields.empty(); }
  /// The rows that were added since the last call, for the peers.
  Message take_news();

  /// The ranks that should answer but have not: they have no row, though one of their peers has answered for
  /// itself. Of a rank whose peers have all left, nobody can tell.
  std::vector<int> silent_ranks() const;
  /// Who has held up `waiting_rank`, if only for longer than `timeout`.
  Failure explain(int waiting_rank, dist::Seconds timeout) const;

 private:
  std::vector<int> ranks_where(const std::function<bool(const Progress*)>& holds) const;

  int world_size_;
  std::map<int, Progress> rows_;
  Message news_{Message::Kind::Progress};
};

}  // namespace lockstep::detail
