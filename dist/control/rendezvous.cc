#include <algorithm>

#include <lockstep/dist/control/rendezvous.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

using Kind = Message::Kind;
using dist::Seconds;

/// Connections that may be waiting to say hello, besides one for each rank.
constexpr size_t kMostUntrusted = 64;
constexpr Seconds kRetryTime{0.02};
constexpr Seconds kConnectTime{5};
constexpr Seconds kReplyTime{2};

/// Takes the same time wherever they differ.
bool same_secret(const std::string& a, const std::string& b) {
  if (a.size() != b.size()) return false;
  int difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference |= a[i] ^ b[i];
  return difference == 0;
}

Message hello(const Job& job, int port) {
  return {Kind::Hello,
          {job.token, std::to_string(job.rank), std::to_string(job.world_size), std::to_string(port)}};
}

/// A connection that has shown the right token.
struct Arrival {
  Link link;
  Message hello;
};

/// Accepts only connections that show the job's token. It never waits for one of them, so a port scanner
/// that connects and stays silent delays nobody.
class Listener {
 public:
  Listener(const Job& job, FileDescriptor socket) : job_(job), socket_(std::move(socket)) {}

  Endpoint endpoint() const { return local_endpoint(socket_); }

  /// Waits until something happens here or among `others`.
  std::vector<Arrival> admit(Deadline deadline, std::vector<pollfd> others = {}) {
    others.push_back({socket_.get(), POLLIN, 0});
    for (const Link& link : waiting_) others.push_back(link.interest());
    wait_for_events(others, deadline);
    if (FileDescriptor socket = accept_from(socket_)) {
      if (waiting_.size() >= kMostUntrusted + job_.world_size) waiting_.pop_front();
      waiting_.emplace_back(std::move(socket));
    }

    std::vector<Arrival> arrivals;
    for (Link& link : waiting_) {
      std::optional<Message> message = link.receive();
      if (!message) continue;
      Link sender = std::exchange(link, {});
      if (message->kind != Kind::Hello) continue;
      if (same_secret(message->text(0), job_.token)) {
        sender.trust();
        arrivals.push_back({std::move(sender), std::move(*message)});
      } else {
        sender.send({Kind::Refusal, {"its token differs"}});
      }
    }
    std::erase_if(waiting_, [](const Link& link) { return !link.is_open(); });
    return arrivals;
  }

 private:
  const Job& job_;
  FileDescriptor socket_;
  std::deque<Link> waiting_;
};

[[noreturn]] void give_up(Channel& channel, const std::string& cause, int culprit) {
  channel.break_group(cause, culprit);
  channel.investigate("init_process_group");
}

FileDescriptor listen_as_master(const Job& job) {
  const std::vector<Endpoint> choices = resolve(job.master_addr, job.master_port);
  try {
    return listen_on(choices);
  } catch (const Error& error) {
    fail(error.what(), "; MASTER_ADDR must be an address of rank 0's machine, and the port a free one, ",
         "which LOCKSTEP_PORT can set");
  }
}

/// Why an arrival cannot be in this job, or nothing.
std::string why_not_in_job(const Job& job, const Message& hello, const std::vector<int>& missing) {
  const int64_t rank = hello.number(1);
  if (hello.number(2) != job.world_size) {
    return concat("rank ", rank, " was started with a world size of ", hello.number(2), ", but rank 0 with ",
                  job.world_size);
  }
  if (std::ranges::find(missing, rank) == missing.end())
    return concat("two processes claim to be rank ", rank, "; give each machine its own --node-rank");
  return {};
}

void connect_as_master(Channel& channel, Deadline deadline) {
  const Job& job = channel.job();
  std::vector<Link> links(job.world_size);
  std::vector<int> missing;
  for (int rank = 1; rank < job.world_size; ++rank) missing.push_back(rank);
  Message addresses{Kind::Addresses, std::vector<std::string>(2 * links.size())};
  const auto fail_all = [&](const std::string& cause, int culprit) {
    for (Link& link : links) link.send({Kind::Failure, {cause, std::to_string(culprit)}});
    give_up(channel, cause, culprit);
  };

  // The listener closes with this loop, before any rank has the addresses. Otherwise a fast rank could go on
  // to make its next group, and reach this group's listener on the same port.
  for (Listener listener(job, listen_as_master(job)); !missing.empty();) {
    std::vector<pollfd> interests;
    interests.reserve(links.size());
    for (const Link& link : links) interests.push_back(link.interest());
    for (Arrival& arrival : listener.admit(deadline, interests)) {
      arrival.link.send({Kind::Welcome});
      if (const std::string problem = why_not_in_job(job, arrival.hello, missing); !problem.empty()) {
        arrival.link.send({Kind::Failure, {problem}});
        fail_all(problem, -1);
      }
      const int64_t rank = arrival.hello.number(1);
      std::erase(missing, rank);
      addresses.fields[2 * rank] = remote_endpoint(arrival.link.socket()).host;
      addresses.fields[2 * rank + 1] = arrival.hello.text(3);
      links[rank] = std::move(arrival.link);
    }
    bool time_is_up = Clock::now() >= deadline;
    for (Link& link : links) time_is_up |= link.receive().has_value();
    if (time_is_up && !missing.empty()) {
      fail_all(concat(name_ranks(missing), " never started, or could not reach ", listener.endpoint(),
                      " with this job's token within the timeout of ", job.timeout.count(), " s"),
               missing.front());
    }
  }

  // A dead rank is announced only now, so that ranks which connected after its death hear of it too.
  for (int rank = 1; rank < job.world_size; ++rank) {
    if (!links[rank].is_open()) fail_all(concat("rank ", rank, " died while the others were starting"), rank);
  }
  for (Link& link : links) link.send(addresses);
  for (int rank = 1; rank < job.world_size; ++rank) channel.attach(rank, std::move(links[rank]));
}

/// Returns the link to rank 0, and a listener for the higher ranks on the interface that leads to it.
std::pair<Link, FileDescriptor> report_to_master(Channel& channel, Deadline deadline) {
  const Job& job = channel.job();
  const std::vector<Endpoint> choices = resolve(job.master_addr, job.master_port);
  std::string problem;
  do {
    for (const Endpoint& master : choices) {
      Link link(connect_to(master, std::min(deadline, after(kConnectTime))));
      if (!link.is_open()) {
        const std::string reason = last_system_error();
        if (problem.empty()) problem = concat(master, ": ", reason);
        continue;
      }
      FileDescriptor listener = listen_on({{local_endpoint(link.socket()).host, 0}});
      link.send(hello(job, local_endpoint(listener).port));
      const std::optional<Message> answer = link.await(deadline);
      if (answer && answer->kind == Kind::Welcome) return {std::move(link), std::move(listener)};
      if (answer && answer->kind == Kind::Refusal) {
        give_up(channel,
                concat("the rank 0 at ", master,
                       " belongs to another job: its token differs; give all ranks the ",
                       "same LOCKSTEP_TOKEN, and each job its own port"),
                -1);
      }
      problem = concat(master, " takes connections, but does not answer as a rank would");
    }
    std::this_thread::sleep_for(kRetryTime);
  } while (Clock::now() < deadline);
  give_up(channel,
          concat("rank 0 never started, or could not be reached within the timeout of ", job.timeout.count(),
                 " s (", problem, ")"),
          0);
}

Message await_addresses(Channel& channel, Link& master, Deadline deadline) {
  std::optional<Message> answer = master.await(deadline);
  if (!answer) {
    // Only rank 0 knows who is missing.
    master.send({Kind::TimedOut});
    answer = master.await(after(kReplyTime));
  }
  if (!answer)
    give_up(channel,
            concat("rank 0 ", master.is_open() ? "stalled" : "died", " while the others were starting"), 0);
  if (answer->kind != Kind::Addresses) give_up(channel, answer->text(0), static_cast<int>(answer->number(1)));
  return std::move(*answer);
}

void connect_through_master(Channel& channel, Deadline deadline) {
  const Job& job = channel.job();
  auto [master, listening_socket] = report_to_master(channel, deadline);
  Listener listener(job, std::move(listening_socket));
  master.trust();
  const Message addresses = await_addresses(channel, master, deadline);
  channel.attach(0, std::move(master));

  // From here on rank 0 watches everyone, and its `Failure` names the first to fail. So this rank's own waits
  // last a little longer than rank 0's.
  deadline = after(job.timeout + kReplyTime);
  for (int rank = 1; rank < job.rank; ++rank) {
    const Endpoint endpoint{addresses.text(2 * rank), static_cast<int>(addresses.number(2 * rank + 1))};
    Link link(connect_to(endpoint, deadline));
    if (!link.is_open()) {
      const std::string reason = last_system_error();
      for (const Deadline end = after(kReplyTime); !channel.is_broken() && Clock::now() < end;)
        std::this_thread::sleep_for(kRetryTime);
      give_up(channel, concat("rank ", rank, " cannot be reached at ", endpoint, ": ", reason), rank);
    }
    link.trust();
    link.send(hello(job, 0));
    channel.attach(rank, std::move(link));
  }

  std::vector<int> missing;
  for (int rank = job.rank + 1; rank < job.world_size; ++rank) missing.push_back(rank);
  while (!missing.empty()) {
    if (channel.is_broken() || Clock::now() >= deadline)
      give_up(channel, concat(name_ranks(missing), " did not connect to ", listener.endpoint()),
              missing.front());
    for (Arrival& arrival : listener.admit(after(kRetryTime))) {
      const int64_t rank = arrival.hello.number(1);
      if (std::erase(missing, rank) != 0) channel.attach(static_cast<int>(rank), std::move(arrival.link));
    }
  }
}

}  // namespace

void connect_ranks(Channel& channel) {
  const Deadline deadline = after(channel.job().timeout);
  return channel.job().rank == 0 ? connect_as_master(channel, deadline)
                                 : connect_through_master(channel, deadline);
}

}  // namespace lockstep::detail
