#include <algorithm>

#include <sys/eventfd.h>

#include <lockstep/dist/control/channel.h>
#include <lockstep/dist/control/signal_block.h>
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

Channel::Channel(Job job) : job_(std::move(job)), peers_(job_.world_size) {
  if (job_.world_size == 1) return;
  wakeup_ = FileDescriptor(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  if (!wakeup_) fail("cannot make an event descriptor: ", last_system_error());
  const SignalBlock block;
  thread_ = std::thread([this] {
    try {
      serve();
    } catch (const std::exception& error) {
      break_group(concat("rank ", job_.rank, " lost its control channel: ", error.what()), job_.rank);
    }
  });
}

Channel::~Channel() {
  if (!thread_.joinable()) return;
  {
    Lock lock(mutex_);
    wait_until(changed_, lock, after(kAnswerTime),
               [&] { return ranks_where([](const Peer& peer) { return !peer.link.is_flushed(); }).empty(); });
    closing_ = true;
  }
  wake();
  thread_.join();
}

void Channel::attach(int rank, Link link) {
  const Lock lock(mutex_);
  if (host_.empty()) host_ = local_endpoint(link.socket()).host;
  Peer& peer = peers_[rank];
  peer.link = std::move(link);
  if (broken_) peer.link.send({Kind::Failure, {cause_}});
  wake();
}

std::string Channel::host() const {
  const Lock lock(mutex_);
  return host_;
}

std::vector<Channel::Call> Channel::exchange(const Call& call, dist::Seconds timeout) {
  const Deadline deadline = after(timeout);
  Lock lock(mutex_);
  ++calls_;
  check_departed_ranks();
  if (broken_) throw_failure(call.action);
  send_to_all({Kind::Call, {call.action, call.payload}});

  std::vector<int> late;
  wait_until(changed_, lock, deadline, [&] {
    late = ranks_where([](const Peer& peer) { return peer.calls.empty(); });
    if (std::ranges::any_of(late, [&](int rank) { return !peers_[rank].link.is_open(); }))
      break_if_a_rank_died();
    return late.empty() || broken_;
  });
  if (!late.empty()) {
    find_culprit(lock, late, timeout);
    throw_failure(call.action);
  }

  std::vector<Call> calls;
  peers_[job_.rank].calls.push_back(call);
  for (Peer& peer : peers_) {
    calls.push_back(std::move(peer.calls.front()));
    peer.calls.pop_front();
  }
  return calls;
}

void Channel::count_call() {
  const Lock lock(mutex_);
  ++calls_;
  check_departed_ranks();
}

void Channel::count_transfer() {
  const Lock lock(mutex_);
  ++transfers_;
  check_departed_ranks();
}

void Channel::check(const std::string& during) const {
  if (!broken_) return;
  const Lock lock(mutex_);
  throw_failure(during);
}

void Channel::break_group(const std::string& cause, int culprit) {
  const Lock lock(mutex_);
  break_group_locked(cause, culprit);
}

void Channel::investigate(const std::string& during) {
  Lock lock(mutex_);
  find_culprit(lock, {}, job_.timeout);
  throw_failure(during);
}

void Channel::supervise_with(std::function<void(bool is_broken)> handler) {
  const Lock lock(mutex_);
  supervise_ = std::move(handler);
  if (supervise_) supervise_(broken_);
}

void Channel::say_goodbye() {
  const Lock lock(mutex_);
  if (!broken_) send_to_all({Kind::Goodbye, {std::to_string(calls_), std::to_string(transfers_)}});
}

void Channel::await_release() {
  Lock lock(mutex_);
  wait_until(changed_, lock, after(std::min(job_.timeout, kLongestReleaseWait)), [&] {
    return broken_ ||
           ranks_where([](const Peer& peer) { return peer.link.is_open() && !peer.released_us; }).empty();
  });
}

void Channel::serve() {
  std::vector<pollfd> interests(peers_.size());
  Lock lock(mutex_);
  while (!closing_) {
    for (size_t rank = 0; rank < peers_.size(); ++rank) interests[rank] = peers_[rank].link.interest();
    interests[job_.rank] = {wakeup_.get(), POLLIN, 0};
    const Deadline deadline = broken_ ? Deadline::max() : after(Clock::kTick);
    lock.unlock();
    changed_.notify_all();
    wait_for_events(interests, deadline);
    lock.lock();

    for (int rank = 0; rank < job_.world_size; ++rank) {
      if (interests[rank].revents == 0) continue;
      eventfd_t wakeups = 0;
      if (rank == job_.rank) {
        eventfd_read(wakeup_.get(), &wakeups);
      } else {
        read_from(rank);
      }
    }
    if (Clock::now() >= grace_ends_) break_if_a_rank_died();
    if (supervise_) supervise_(broken_);
  }
}

void Channel::wake() const { eventfd_write(wakeup_.get(), 1); }

void Channel::read_from(int rank) {
  Peer& peer = peers_[rank];
  peer.link.flush();
  while (std::optional<Message> message = peer.link.receive()) handle(rank, std::move(*message));
  if (peer.link.is_open() || peer.left || first_dead_) return;
  first_dead_ = rank;
  grace_ends_ = after(kGraceAfterDeath);
}

void Channel::handle(int rank, Message message) {
  Peer& peer = peers_[rank];
  switch (message.kind) {
    case Kind::Call:
      message.fields.resize(2);
      peer.calls.push_back({std::move(message.fields[0]), std::move(message.fields[1])});
      break;
    case Kind::Probe:
      send(peer, {Kind::Progress, {std::to_string(calls_)}});
      break;
    case Kind::Progress:
      peer.progress = message.number(0);
      break;
    case Kind::Failure:
      break_group_locked(message.text(0), static_cast<int>(message.number(1)));
      break;
    case Kind::Goodbye:
      peer.left = true;
      peer.progress = message.number(0);
      peer.awaited_count = message.number(1);
      check_departed_ranks();
      break;
    case Kind::Release:
      peer.released_us = true;
      break;
    default:  // left over from the rendezvous
      break;
  }
}

void Channel::send(Peer& peer, const Message& message) {
  peer.link.send(message);
  if (!peer.link.is_flushed()) wake();
}

void Channel::send_to_all(const Message& message) {
  for (Peer& peer : peers_) send(peer, message);
}

std::vector<int> Channel::ranks_where(const std::function<bool(const Peer&)>& holds) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < job_.world_size; ++rank) {
    if (rank != job_.rank && holds(peers_[rank])) ranks.push_back(rank);
  }
  return ranks;
}

void Channel::check_departed_ranks() {
  const std::vector<int> early =
      ranks_where([&](const Peer& peer) { return peer.left && peer.progress < calls_; });
  if (!early.empty()) {
    break_group_locked(
        concat(name_ranks(early), " left the group while others still had collective calls to make"),
        early.front());
  }
  for (Peer& peer : peers_) {
    if (!peer.awaited_count || transfers_ < *peer.awaited_count) continue;
    peer.awaited_count.reset();
    send(peer, {Kind::Release});
  }
}

void Channel::break_if_a_rank_died() {
  if (!first_dead_) return;
  break_group_locked(concat("rank ", *first_dead_, " died: it was killed, crashed or lost its connection"),
                     *first_dead_);
}

void Channel::break_group_locked(const std::string& cause, int culprit) {
  if (broken_) return;
  cause_ = cause;
  send_to_all({Kind::Failure, {cause, std::to_string(culprit)}});
  if (!job_.launcher_mailbox.empty() && culprit >= 0)
    post_to_mailbox(job_.launcher_mailbox, std::to_string(culprit));
  broken_ = true;
  if (supervise_) supervise_(true);
  changed_.notify_all();
}

void Channel::find_culprit(Lock& lock, const std::vector<int>& late, dist::Seconds timeout) {
  if (broken_) return;
  send_to_all({Kind::Probe});
  std::vector<int> silent;
  wait_until(changed_, lock, after(kAnswerTime), [&] {
    silent = ranks_where([](const Peer& peer) { return peer.link.is_open() && !peer.progress; });
    break_if_a_rank_died();
    return silent.empty() || broken_;
  });

  const std::string waited = concat("the timeout of ", timeout.count(), " s");
  if (!silent.empty()) {
    return break_group_locked(concat(name_ranks(silent), " stalled: no answer within ", waited,
                                     ", as from a stopped process or an unreachable machine"),
                              silent.front());
  }
  // A rank that is late for this call may itself be waiting for one that is further behind.
  int64_t fewest = calls_;
  for (const Peer& peer : peers_) fewest = std::min(fewest, peer.progress.value_or(calls_));
  const std::vector<int> behind =
      fewest == calls_ ? late : ranks_where([&](const Peer& peer) { return peer.progress == fewest; });
  if (!behind.empty()) {
    return break_group_locked(
        concat(name_ranks(behind), " stalled: alive, but busy elsewhere for longer than ", waited,
               "; if that is expected, raise LOCKSTEP_TIMEOUT or wait in a barrier with a longer one"),
        behind.front());
  }
  break_group_locked(concat("a transfer failed or took longer than ", waited,
                            ", though every rank is alive and has started it; check the network"),
                     -1);
}

void Channel::throw_failure(const std::string& during) const {
  if (error_.empty()) error_ = during.empty() ? cause_ : concat(cause_, " (noticed during ", during, ")");
  throw dist::CommunicationError(error_);
}

}  // namespace lockstep::detail
