#include <algorithm>
#include <ranges>
#include <utility>

#include <sys/eventfd.h>

#include <lockstep/dist/control/channel.h>
#include <lockstep/dist/control/signal_block.h>
#include <lockstep/dist/control/topology.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

using Kind = Message::Kind;

/// How long a rank's thread may take to answer.
constexpr dist::Seconds kAnswerTime{2};
/// A rank may end with `exit`, without a goodbye, while the others are completing their last collective. So
/// a death breaks the group at once only for those who wait for the dead rank.
constexpr dist::Seconds kGraceAfterDeath{1};
constexpr dist::Seconds kLongestReleaseWait{30};

}  // namespace

Channel::Channel(Job job)
    : job_(std::move(job)),
      children_(children_of(job_.rank, job_.world_size)),
      progress_table_(job_.world_size) {
  if (job_.world_size == 1) return;
  for (const int peer : peers_of(job_.rank, job_.world_size)) peers_[peer];
  wakeup_ = FileDescriptor(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  if (!wakeup_) fail("cannot make an event descriptor: ", last_system_error());
  const SignalBlock block;
  thread_ = std::thread([this] {
    try {
      serve();
    } catch (const std::exception& error) {
      break_group({concat("rank ", job_.rank, " lost its control channel: ", error.what()), job_.rank});
    }
  });
}

Channel::~Channel() {
  if (!thread_.joinable()) return;
  {
    Lock lock(mutex_);
    wait_until(changed_, lock, after(kAnswerTime), [&] {
      return peers_where([](int /*rank*/, const Peer& peer) { return !peer.link.is_flushed(); }).empty();
    });
    closing_ = true;
  }
  wake();
  thread_.join();
}

void Channel::attach(int peer, Link link) {
  const Lock lock(mutex_);
  peers_.at(peer).link = std::move(link);
  if (broken_) send(peer, failure_message());
  wake();
}

ControlTraffic Channel::traffic() const {
  const Lock lock(mutex_);
  return traffic_;
}

// Messages.

void Channel::serve() {
  std::vector<pollfd> interests;
  Lock lock(mutex_);
  while (!closing_) {
    interests.clear();
    for (const auto& [rank, peer] : peers_) interests.push_back(peer.link.interest());
    interests.push_back({wakeup_.get(), POLLIN, 0});
    const Deadline deadline = broken_ ? Deadline::max() : after(Clock::kTick);
    lock.unlock();
    changed_.notify_all();
    wait_for_events(interests, deadline);
    lock.lock();

    auto interest = interests.begin();
    for (const auto& [rank, peer] : peers_) {
      if (interest++->revents != 0) read_from(rank);
    }
    if (eventfd_t wakeups = 0; interest->revents != 0) eventfd_read(wakeup_.get(), &wakeups);
    if (Clock::now() >= grace_ends_) break_if_a_peer_died();
    if (!progress_table_.is_empty()) report_progress();
    if (supervise_) supervise_(broken_);
  }
}

void Channel::wake() const { eventfd_write(wakeup_.get(), 1); }

void Channel::read_from(int rank) {
  Peer& peer = peers_.at(rank);
  peer.link.flush();
  while (std::optional<Message> message = peer.link.receive()) handle(rank, std::move(*message));
  if (peer.link.is_open() || peer.left_after || first_dead_) return;
  first_dead_ = rank;
  grace_ends_ = after(kGraceAfterDeath);
}

void Channel::handle(int rank, Message message) {
  ++traffic_.messages;
  traffic_.bytes += static_cast<int64_t>(message.size());
  Peer& peer = peers_.at(rank);
  switch (message.kind) {
    case Kind::Calls:
      peer.calls = decode(std::move(message), rank);
      pass_up();
      break;
    case Kind::Outcome:
      pass_down(std::move(message));
      break;
    case Kind::Note:
      peer.note = message.text(0);
      break;
    case Kind::Progress:
      progress_table_.add(message);
      break;
    case Kind::Failure:
      others_outcomes_ = std::max(others_outcomes_, message.number(2));
      break_group_locked({message.text(0), static_cast<int>(message.number(1))});
      break;
    case Kind::Goodbye:
      peer.left_after = message.number(0);
      peer.awaited_count = message.number(1);
      check_departed_ranks();
      break;
    case Kind::Release:
      peer.released_us = true;
      break;
    default:  // only the rendezvous sends the others
      break;
  }
}

void Channel::send(int rank, const Message& message) {
  ++traffic_.messages;
  traffic_.bytes += static_cast<int64_t>(message.size());
  Link& link = peers_.at(rank).link;
  link.send(message);
  if (!link.is_flushed()) wake();
}

void Channel::send_to_peers(const Message& message) {
  for (const auto& [rank, peer] : peers_) send(rank, message);
}

std::vector<int> Channel::peers_where(const PeerTest& holds) const {
  std::vector<int> ranks;
  for (const auto& [rank, peer] : peers_) {
    if (holds(rank, peer)) ranks.push_back(rank);
  }
  return ranks;
}

// Agreements.

void Channel::begin_agreement(const std::string& action) {
  ++progress_.calls;
  ++progress_.agreements;
  check_departed_ranks();
  if (broken_) throw_failure(action);
}

Calls Channel::exchange(const std::string& action, const std::string& payload, dist::Seconds timeout,
                        const Merge& merge) {
  Lock lock(mutex_);
  begin_agreement(action);
  own_call_ = {{action, {.rank = job_.rank, .payload = payload}}};
  if (job_.world_size == 1) return std::exchange(own_call_, {});
  merge_ = merge;
  pass_up();
  await(lock, action, timeout, [&](int rank, const Peer& peer) {
    if (!outcome_.empty()) return false;
    const bool is_child = std::ranges::binary_search(children_, rank);
    return is_child ? !own_call_.empty() && peer.calls.empty() : rank == parent_of(job_.rank);
  });
  return std::exchange(outcome_, {});
}

void Channel::pass_up() {
  const auto is_missing = [&](int child) { return peers_.at(child).calls.empty(); };
  if (broken_ || own_call_.empty() || std::ranges::any_of(children_, is_missing)) return;
  try {
    Calls calls = own_call_;
    for (const int child : children_) append(calls, peers_.at(child).calls, merge_);
    job_.rank == 0 ? pass_down(encode(Kind::Outcome, calls))
                   : send(parent_of(job_.rank), encode(Kind::Calls, calls));
  } catch (const std::exception& error) {
    return break_group_locked({concat("rank ", job_.rank, " cannot pass a call on: ", error.what())});
  }
  own_call_.clear();
  for (const int child : children_) peers_.at(child).calls.clear();
}

void Channel::pass_down(Message outcome) {
  for (const int child : children_ | std::views::reverse) send(child, outcome);
  outcome_ = decode(std::move(outcome), 0);
  ++outcomes_;
}

std::map<int, std::string> Channel::exchange_with_peers(const std::string& action,
                                                        const std::map<int, std::string>& notes) {
  Lock lock(mutex_);
  begin_agreement(action);
  for (const auto& [rank, note] : notes) send(rank, {Kind::Note, {note}});
  await(lock, action, job_.timeout, [](int /*rank*/, const Peer& peer) { return !peer.note; });
  std::map<int, std::string> received;
  for (auto& [rank, peer] : peers_) received[rank] = std::exchange(peer.note, {}).value_or("");
  return received;
}

void Channel::await(Lock& lock, const std::string& action, dist::Seconds timeout,
                    const PeerTest& is_awaited) {
  std::vector<int> awaited;
  wait_until(changed_, lock, after(timeout), [&] {
    awaited = peers_where(is_awaited);
    // While the group is starting, a peer may have left because of another rank before it had accepted this
    // one's link, and so without saying why. The grace lets the true cause come from another peer.
    const auto is_gone = [&](int rank) { return !peers_.at(rank).link.is_open(); };
    if (outcomes_ > 0 && std::ranges::any_of(awaited, is_gone)) break_if_a_peer_died();
    return awaited.empty() || broken_;
  });
  // News of a failure can overtake the outcome of the call before it, which must still end alike on all
  // ranks. Rank 0 is the first to have each outcome, so it never waits here.
  if (others_outcomes_ > outcomes_) {
    const Link& parent = peers_.at(parent_of(job_.rank)).link;
    wait_until(changed_, lock, after(kAnswerTime), [&] { return !outcome_.empty() || !parent.is_open(); });
    awaited = peers_where(is_awaited);
  }
  // If its own call is still here, the group broke before rank 0 could merge it with those of its children.
  if (awaited.empty() && own_call_.empty()) return;
  find_culprit(lock, timeout);
  throw_failure(action);
}

void Channel::count_call() {
  const Lock lock(mutex_);
  ++progress_.calls;
  check_departed_ranks();
}

void Channel::count_transfer() {
  const Lock lock(mutex_);
  ++transfers_;
  check_departed_ranks();
}

// Leaving.

void Channel::say_goodbye() {
  const Lock lock(mutex_);
  if (!broken_) send_to_peers({Kind::Goodbye, {std::to_string(progress_.calls), std::to_string(transfers_)}});
}

void Channel::await_release() {
  Lock lock(mutex_);
  const auto holds_us = [](int /*rank*/, const Peer& peer) {
    return peer.link.is_open() && !peer.released_us;
  };
  wait_until(changed_, lock, after(std::min(job_.timeout, kLongestReleaseWait)),
             [&] { return broken_ || peers_where(holds_us).empty(); });
}

void Channel::check_departed_ranks() {
  // Others may have left too, which only their own peers know.
  const auto left_early = [&](int /*rank*/, const Peer& peer) {
    return peer.left_after && *peer.left_after < progress_.calls;
  };
  if (!peers_where(left_early).empty()) start_inquiry(job_.timeout);
  for (auto& [rank, peer] : peers_) {
    if (!peer.awaited_count || transfers_ < *peer.awaited_count) continue;
    peer.awaited_count.reset();
    send(rank, {Kind::Release});
  }
}

// Failures.

Failure Channel::failure() const {
  const Lock lock(mutex_);
  return failure_;
}

void Channel::check(const std::string& during) const {
  if (!broken_) return;
  const Lock lock(mutex_);
  throw_failure(during);
}

void Channel::break_group(const Failure& failure) {
  const Lock lock(mutex_);
  break_group_locked(failure);
}

void Channel::investigate(const std::string& during) {
  Lock lock(mutex_);
  find_culprit(lock, job_.timeout);
  throw_failure(during);
}

void Channel::supervise_with(std::function<void(bool is_broken)> handler) {
  const Lock lock(mutex_);
  supervise_ = std::move(handler);
  if (supervise_) supervise_(broken_);
}

void Channel::break_if_a_peer_died() {
  if (!first_dead_) return;
  break_group_locked(
      {concat("rank ", *first_dead_, " died: it was killed, crashed or lost its connection"), *first_dead_});
}

Message Channel::failure_message() const {
  return {Kind::Failure,
          {failure_.cause, std::to_string(failure_.culprit),
           std::to_string(std::max(outcomes_, others_outcomes_))}};
}

void Channel::break_group_locked(const Failure& failure) {
  if (broken_) return;
  failure_ = failure;
  send_to_peers(failure_message());
  if (!job_.launcher_mailbox.empty() && failure.culprit >= 0)
    post_to_mailbox(job_.launcher_mailbox, std::to_string(failure.culprit));
  broken_ = true;
  if (supervise_) supervise_(true);
  changed_.notify_all();
}

void Channel::start_inquiry(dist::Seconds timeout) {
  if (inquiry_) return;
  inquiry_ = timeout;
  report_progress();
}

void Channel::report_progress() {
  break_if_a_peer_died();
  if (broken_) return;
  progress_table_.add(job_.rank, progress_);
  for (const auto& [rank, peer] : peers_) {
    if (peer.left_after) progress_table_.add(rank, {.calls = *peer.left_after, .has_left = true});
  }
  const auto quiet_time = Clock::now() - last_news_;
  if (progress_table_.has_news()) {
    // At most once per tick, or each rank's row would cross each link in a message of its own.
    if (quiet_time < Clock::kTick) return;
    send_to_peers(progress_table_.take_news());
    last_news_ = Clock::now();
  } else if (inquiry_ && (quiet_time > kAnswerTime || progress_table_.silent_ranks().empty())) {
    break_group_locked(progress_table_.explain(job_.rank, *inquiry_));
  }
}

void Channel::find_culprit(Lock& lock, dist::Seconds timeout) {
  start_inquiry(timeout);
  wait_until(changed_, lock, Deadline::max(), [&] {
    report_progress();
    return broken_.load();
  });
}

void Channel::throw_failure(const std::string& during) const {
  if (error_.empty())
    error_ = during.empty() ? failure_.cause : concat(failure_.cause, " (noticed during ", during, ")");
  throw dist::CommunicationError(error_);
}

}  // namespace lockstep::detail
