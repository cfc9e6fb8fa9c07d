#include <algorithm>
#include <cerrno>
#include <set>

#include <lockstep/dist/control/listener.h>
#include <lockstep/dist/control/rendezvous.h>
#include <lockstep/dist/control/topology.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

using Kind = Message::Kind;
using dist::Seconds;

constexpr const char* kStarting = "init_process_group";
/// Ends the `Hello` of a rank that has come before: it asks whether the job has failed, or says that its own
/// timeout has run out.
constexpr const char* kWaiting = "waiting";
constexpr const char* kLate = "late";
constexpr Seconds kRetryTime{0.02};
constexpr Seconds kConnectTime{5};
constexpr Seconds kReplyTime{2};
/// Well within the timeout, so that a firewall is named before the ranks behind it blame rank 0.
constexpr Seconds kLongestCallBack{20};
/// Between a waiting rank's checks that rank 0 is still there.
constexpr Seconds kCheckPeriod{1};

Message hello(const Job& job, int port = 0) {
  return {Kind::Hello,
          {job.token, std::to_string(job.rank), std::to_string(job.world_size), std::to_string(port)}};
}

Message message_of(const Failure& failure) {
  return {Kind::Failure, {failure.cause, std::to_string(failure.culprit)}};
}

Failure failure_in(const Message& message) { return {message.text(0), static_cast<int>(message.number(1))}; }

[[noreturn]] void give_up(Channel& channel, const Failure& failure) {
  channel.break_group(failure);
  channel.investigate(kStarting);
}

/// Connects to a rank's listener and says hello. Closed on failure, with the reason in `errno`.
Link call_rank(const Job& job, const Endpoint& endpoint, Deadline deadline) {
  Link link(connect_to(endpoint, deadline));
  if (!link.is_open()) return link;
  link.trust();
  link.send(hello(job));
  return link;
}

/// Why `call_rank` has just failed.
Failure unreachable(int rank, const Endpoint& endpoint) {
  const bool was_refused = errno == ECONNREFUSED;
  const std::string reason = concat("cannot be reached at ", endpoint, ": ", last_system_error());
  return {concat("rank ", rank, was_refused ? " died while the others were starting, or " : " ", reason),
          rank};
}

void meet(Channel& channel) {
  // A little longer than the ranks wait for their peers, since that error says more.
  channel.exchange(kStarting, {}, channel.job().timeout + kReplyTime);
}

/// Rank 0's side.
class Master {
 public:
  explicit Master(Channel& channel) : channel_(channel), job_(channel.job()) {
    const std::vector<Endpoint> choices = resolve(job_.master_addr, job_.master_port);
    try {
      listener_.emplace(job_.token, listen_on(choices));
    } catch (const Error& error) {
      fail(error.what(), "; MASTER_ADDR must be an address of rank 0's machine, and the port a free one, ",
           "which LOCKSTEP_PORT can set");
    }
  }

  std::string connect(Deadline deadline) {
    try {
      gather_ranks(deadline);
      send_addresses();
      // Before any rank can finish. Otherwise it could make its next group, and reach this group's listener.
      listener_.reset();
      meet(channel_);
    } catch (const dist::CommunicationError&) {
      tell_all(channel_.failure());
      throw;
    }
    return host_;
  }

 private:
  /// Why the sender cannot be in this job, or nothing.
  std::string why_not_in_job(const Message& greeting) const {
    const int64_t rank = greeting.number(1);
    if (greeting.number(2) != job_.world_size) {
      return concat("rank ", rank, " was started with a world size of ", greeting.number(2),
                    ", but rank 0 with ", job_.world_size);
    }
    if (rank < 1 || rank >= job_.world_size || endpoints_.contains(static_cast<int>(rank)))
      return concat("two processes claim to be rank ", rank, "; give each machine its own --node-rank");
    return {};
  }

  void gather_ranks(Deadline deadline) {
    while (std::ssize(endpoints_) < job_.world_size - 1) {
      if (Clock::now() >= deadline) give_up(channel_, name_missing_ranks());
      for (auto& [link, greeting] : listener_->admit(deadline)) {
        if (!greeting.text(4).empty()) {
          if (greeting.text(4) == kLate) deadline = Clock::now();
        } else if (const std::string problem = why_not_in_job(greeting); !problem.empty()) {
          link.send(message_of({problem}));
          give_up(channel_, {problem});
        } else {
          if (host_.empty()) host_ = local_endpoint(link.socket()).host;
          endpoints_[static_cast<int>(greeting.number(1))] = {remote_endpoint(link.socket()).host,
                                                              static_cast<int>(greeting.number(3))};
          link.send({Kind::Welcome});
        }
      }
    }
  }

  Failure name_missing_ranks() const {
    std::vector<int> missing;
    for (int rank = 1; rank < job_.world_size; ++rank) {
      if (!endpoints_.contains(rank)) missing.push_back(rank);
    }
    return {concat(name_ranks(missing), " never started, or could not reach ", listener_->endpoint(),
                   " with this job's token within the timeout of ", job_.timeout.count(), " s"),
            missing.front()};
  }

  void send_addresses() {
    for (const auto& [rank, endpoint] : endpoints_) {
      channel_.check(kStarting);
      // A rank whose connection was reset at once has no address.
      if (endpoint.host.empty())
        give_up(channel_, {concat("rank ", rank, " died while the others were starting"), rank});
      Link link = call_rank(job_, endpoint, after(std::min(job_.timeout / 2, kLongestCallBack)));
      if (!link.is_open()) give_up(channel_, unreachable(rank, endpoint));
      const std::vector<int> peers = peers_of(rank, job_.world_size);
      Message addresses{Kind::Addresses};
      for (const int peer : peers) {
        const Endpoint other = peer == 0 ? Endpoint() : endpoints_.at(peer);
        addresses.fields.insert(addresses.fields.end(), {other.host, std::to_string(other.port)});
      }
      link.send(addresses);
      if (peers.front() == 0) channel_.attach(rank, std::move(link));
    }
  }

  /// A rank that has no peers yet can hear of a failure only from here. One that cannot be called, as behind
  /// a firewall, gets the time to ask.
  void tell_all(const Failure& failure) {
    std::set<std::string> silent_hosts{""};
    bool has_told_all = true;
    for (const auto& [rank, endpoint] : endpoints_) {
      Link link;
      if (!silent_hosts.contains(endpoint.host)) {
        link = call_rank(job_, endpoint, after(kCheckPeriod));
        if (!link.is_open() && errno != ECONNREFUSED) silent_hosts.insert(endpoint.host);
      }
      link.send(message_of(failure));
      has_told_all = has_told_all && link.is_open();
    }
    if (has_told_all || !listener_) return;
    for (const Deadline end = after(kReplyTime); Clock::now() < end;) {
      for (Arrival& arrival : listener_->admit(end)) arrival.link.send(message_of(failure));
    }
  }

  Channel& channel_;
  const Job& job_;
  std::optional<Listener> listener_;
  std::map<int, Endpoint> endpoints_;  ///< where the ranks that have come listen
  std::string host_;
};

/// The side of every other rank.
class Joiner {
 public:
  explicit Joiner(Channel& channel)
      : channel_(channel), job_(channel.job()), peers_(peers_of(job_.rank, job_.world_size)) {
    std::ranges::copy_if(peers_, std::back_inserter(awaited_), [&](int peer) { return peer > job_.rank; });
  }

  std::string connect(Deadline deadline) {
    report_to_master(deadline);
    const Endpoint own = listener_->endpoint();
    await_addresses(deadline);
    deadline = after(job_.timeout);
    call_lower_peers(deadline);
    if (!listen_until(deadline, [&] { return awaited_.empty(); })) {
      // Rank 0 listens until it has given all ranks their addresses, without which they cannot connect.
      if (connect_to(master_, after(kCheckPeriod)))
        give_up(channel_, {"rank 0 stalled while the others were starting", 0});
      give_up(channel_, {concat(name_ranks(awaited_), " did not connect to ", own), awaited_.front()});
    }
    listener_.reset();
    meet(channel_);
    return own.host;
  }

 private:
  /// Starts to listen on the interface that leads to rank 0, and tells rank 0 the port.
  void report_to_master(Deadline deadline) {
    const std::vector<Endpoint> choices = resolve(job_.master_addr, job_.master_port);
    std::string problem;
    do {
      for (const Endpoint& master : choices) {
        Link link(connect_to(master, std::min(deadline, after(kConnectTime))));
        if (!link.is_open()) {
          const std::string reason = last_system_error();
          if (problem.empty()) problem = concat(master, ": ", reason);
          continue;
        }
        master_ = master;
        listener_.emplace(job_.token, listen_on({{local_endpoint(link.socket()).host, 0}}));
        link.send(hello(job_, listener_->endpoint().port));
        const std::optional<Message> answer = link.await(deadline);
        if (answer && answer->kind == Kind::Welcome) return;
        if (answer && answer->kind == Kind::Failure) give_up(channel_, failure_in(*answer));
        if (answer && answer->kind == Kind::Refusal) {
          give_up(channel_, {concat("the rank 0 at ", master,
                                    " belongs to another job: its token differs; give all ranks the ",
                                    "same LOCKSTEP_TOKEN, and each job its own port")});
        }
        problem = concat(master, " takes connections, but does not answer as a rank would");
      }
      std::this_thread::sleep_for(kRetryTime);
    } while (Clock::now() < deadline);
    give_up(channel_, {concat("rank 0 never started, or could not be reached within the timeout of ",
                              job_.timeout.count(), " s (", problem, ")"),
                       0});
  }

  /// Takes the calls of rank 0 and of the higher peers. Returns false at the deadline, and throws if another
  /// rank reports a failure.
  bool listen_until(Deadline deadline, const std::function<bool()>& is_done) {
    while (!is_done()) {
      channel_.check(kStarting);
      if (Clock::now() >= deadline) return false;
      for (auto& [link, greeting] : listener_->admit(after(Clock::kTick))) {
        const auto rank = static_cast<int>(greeting.number(1));
        if (std::erase(awaited_, rank) != 0) {
          channel_.attach(rank, std::move(link));
        } else if (rank == 0) {
          hear_master(std::move(link));
        }
      }
    }
    return true;
  }

  void hear_master(Link link) {
    std::optional<Message> message = link.await(after(job_.timeout));
    if (!message) return;
    if (message->kind == Kind::Failure) give_up(channel_, failure_in(*message));
    addresses_ = std::move(message);
    if (peers_.front() == 0) channel_.attach(0, std::move(link));
  }

  void await_addresses(Deadline deadline) {
    const auto has_addresses = [&] { return addresses_.has_value(); };
    for (bool is_late = false; !listen_until(after(kCheckPeriod), has_addresses);) {
      const bool was_late = std::exchange(is_late, Clock::now() >= deadline);
      const bool is_there = ask_master(is_late ? kLate : kWaiting);
      if (is_there && !was_late) continue;
      if (listen_until(after(kReplyTime), has_addresses)) return;
      if (is_there) ask_master(kLate);
      give_up(channel_,
              {concat("rank 0 ", is_there ? "stalled" : "died", " while the others were starting, or cannot ",
                      "reach this rank at ", listener_->endpoint()),
               0});
    }
  }

  /// Throws if rank 0 reports a failure: only it knows who is missing. Returns false if it has stopped
  /// listening.
  bool ask_master(const char* state) {
    Link link(connect_to(master_, after(kCheckPeriod)));
    if (!link.is_open()) return errno != ECONNREFUSED;
    Message question = hello(job_);
    question.fields.emplace_back(state);
    link.trust();
    link.send(question);
    const std::optional<Message> answer = link.await(after(kCheckPeriod / 2));
    if (answer && answer->kind == Kind::Failure) give_up(channel_, failure_in(*answer));
    return true;
  }

  void call_lower_peers(Deadline deadline) {
    for (size_t i = 0; i < peers_.size() && peers_[i] < job_.rank; ++i) {
      if (peers_[i] == 0) continue;
      const Endpoint endpoint{addresses_->text(2 * i), static_cast<int>(addresses_->number(2 * i + 1))};
      Link link = call_rank(job_, endpoint, deadline);
      if (!link.is_open()) {
        // That peer may have left because of another rank, which this one is about to hear.
        const Failure failure = unreachable(peers_[i], endpoint);
        listen_until(after(kReplyTime), [] { return false; });
        give_up(channel_, failure);
      }
      channel_.attach(peers_[i], std::move(link));
    }
  }

  Channel& channel_;
  const Job& job_;
  const std::vector<int> peers_;
  std::vector<int> awaited_;  ///< the higher peers that have not connected yet
  Endpoint master_;
  std::optional<Listener> listener_;
  std::optional<Message> addresses_;
};

}  // namespace

std::string connect_ranks(Channel& channel) {
  const Deadline deadline = after(channel.job().timeout);
  return channel.job().rank == 0 ? Master(channel).connect(deadline) : Joiner(channel).connect(deadline);
}

}  // namespace lockstep::detail
