#include <algorithm>
#include <utility>

#include <lockstep/dist/control/progress.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {

void ProgressTable::add(int rank, Progress progress) {
  if (!rows_.emplace(rank, progress).second) return;
  for (const int64_t number : {int64_t{rank}, progress.calls, progress.agreements})
    news_.fields.push_back(std::to_string(number));
}

void ProgressTable::add(const Message& news) {
  for (size_t at = 0; at + 3 <= news.fields.size(); at += 3)
    add(static_cast<int>(news.number(at)), {news.number(at + 1), news.number(at + 2)});
}

Message ProgressTable::take_news() { return {news_.kind, std::exchange(news_.fields, {})}; }

Failure ProgressTable::explain(int waiting_rank, int world_size, dist::Seconds timeout) const {
  const std::string waited = concat("the timeout of ", timeout.count(), " s");
  std::vector<int> ranks;
  for (int rank = 0; rank < world_size; ++rank) {
    if (!rows_.contains(rank)) ranks.push_back(rank);
  }
  if (!ranks.empty()) {
    return {concat(name_ranks(ranks), " stalled: no answer within ", waited,
                   ", as from a stopped process or an unreachable machine"),
            ranks.front()};
  }
  // A rank that is late for this call may itself be waiting for one that is further behind.
  const Progress own = rows_.at(waiting_rank);
  Progress least = own;
  for (const auto& [rank, progress] : rows_) least = std::min(least, progress);
  for (const auto& [rank, progress] : rows_) {
    if (progress == least && least < own) ranks.push_back(rank);
  }
  if (!ranks.empty()) {
    return {concat(name_ranks(ranks), " stalled: alive, but busy elsewhere for longer than ", waited,
                   "; if that is expected, raise LOCKSTEP_TIMEOUT or wait in a barrier with a longer one"),
            ranks.front()};
  }
  return {concat("a transfer failed or took longer than ", waited,
                 ", though every rank is alive and has started it; check the network")};
}

}  // namespace lockstep::detail
