#include <algorithm>
#include <utility>

#include <lockstep/dist/control/progress.h>
#include <lockstep/dist/control/topology.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {

void ProgressTable::add(int rank, Progress progress) {
  const auto [row, is_new] = rows_.emplace(rank, progress);
  if (!is_new && (row->second.has_left || !progress.has_left)) return;
  row->second = progress;
  for (const int64_t number :
       {int64_t{rank}, progress.calls, progress.agreements, int64_t{progress.has_left}})
    news_.fields.push_back(std::to_string(number));
}

void ProgressTable::add(const Message& news) {
  constexpr size_t kFieldsPerRow = 4;
  for (size_t at = 0; at + kFieldsPerRow <= news.fields.size(); at += kFieldsPerRow)
    add(static_cast<int>(news.number(at)),
        {news.number(at + 1), news.number(at + 2), news.number(at + 3) != 0});
}

Message ProgressTable::take_news() { return {news_.kind, std::exchange(news_.fields, {})}; }

/// `holds` gets null for a rank without a row.
std::vector<int> ProgressTable::ranks_where(const std::function<bool(const Progress*)>& holds) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < world_size_; ++rank) {
    const auto row = rows_.find(rank);
    if (holds(row != rows_.end() ? &row->second : nullptr)) ranks.push_back(rank);
  }
  return ranks;
}

std::vector<int> ProgressTable::silent_ranks() const {
  const auto has_answered = [&](int rank) { return rows_.contains(rank) && !rows_.at(rank).has_left; };
  std::vector<int> ranks = ranks_where([](const Progress* row) { return row == nullptr; });
  std::erase_if(ranks,
                [&](int rank) { return std::ranges::none_of(peers_of(rank, world_size_), has_answered); });
  return ranks;
}

Failure ProgressTable::explain(int waiting_rank, dist::Seconds timeout) const {
  const auto place = [](const Progress& row) { return std::pair(row.calls, row.agreements); };
  const auto own = place(rows_.at(waiting_rank));
  auto least = own;
  int64_t most_calls = 0;
  for (const auto& [rank, row] : rows_) {
    if (!row.has_left) least = std::min(least, place(row));
    most_calls = std::max(most_calls, row.calls);
  }

  std::vector<int> ranks = ranks_where(
      [&](const Progress* row) { return row != nullptr && row->has_left && row->calls < most_calls; });
  if (!ranks.empty()) {
    const std::vector<int> unknown = ranks_where([](const Progress* row) { return row == nullptr; });
    return {concat(name_ranks(ranks), " left the group while others still had collective calls to make",
                   unknown.empty() ? "" : ", and so perhaps did " + name_ranks(unknown)),
            ranks.front()};
  }
  const std::string waited = concat("the timeout of ", timeout.count(), " s");
  ranks = silent_ranks();
  if (!ranks.empty()) {
    return {concat(name_ranks(ranks), " stalled: no answer within ", waited,
                   ", as from a stopped process or an unreachable machine"),
            ranks.front()};
  }
  // A rank that is late for this call may itself be waiting for one that is further behind.
  ranks = ranks_where(
      [&](const Progress* row) { return row != nullptr && !row->has_left && place(*row) == least; });
  if (least < own) {
    return {concat(name_ranks(ranks), " stalled: alive, but busy elsewhere for longer than ", waited,
                   "; if that is expected, raise LOCKSTEP_TIMEOUT or wait in a barrier with a longer one"),
            ranks.front()};
  }
  return {concat("a transfer failed or took longer than ", waited,
                 ", though every rank is alive and has started it by now; check the network, or raise "
                 "LOCKSTEP_TIMEOUT if a rank may have come just too late")};
}

}  // namespace lockstep::detail
