#include <algorithm>
#include <cstring>

#include <lockstep/dist/control/rendezvous.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

using Kind = Message::Kind;
using dist::Seconds;

/// Connections that may be waiting to say hello, besides one for each rank.
constexpr size_t kMostStrangers = 64;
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

struct Guest {
  Link link;
  Message hello;
};

/// A listener that lets in only those who show the job's token, and that no stranger can hold up.
class Door {
 public:
  Door(const Job& job, Descriptor listener) : job_(job), listener_(std::move(listener)) {}

  Endpoint endpoint() const { return local_endpoint(listener_); }

  /// Waits until something happens here or among `others`.
  std::vector<Guest> admit(Deadline deadline, std::vector<pollfd> others = {}) {
    others.push_back({listener_.get(), POLLIN, 0});
    for (const Link& link : waiting_) others.push_back(link.interest());
    wait_for_events(others, deadline);
    if (Descriptor socket = accept_from(listener_)) {
      if (waiting_.size() >= kMostStrangers + job_.world_size) waiting_.pop_front();
      waiting_.emplace_back(std::move(socket));
    }

    std::vector<Guest> guests;
    for (Link& link : waiting_) {
      std::optional<Message> message = link.receive();
      if (!message) continue;
      Link speaker = std::exchange(link, {});
      if (message->kind != Kind::Hello) continue;
      if (same_secret(message->text(0), job_.token)) {
        speaker.trust();
        guests.push_back({std::move(speaker), std::move(*message)});
      } else {
        speaker.send({Kind::Refusal, {"its token differs"}});
      }
    }
    std::erase_if(waiting_, [](const Link& link) { return !link.is_open(); });
    return guests;
  }

 private:
  const Job& job_;
  Descriptor listener_;
  std::deque<Link> waiting_;
};

[[noreturn]] void give_up(Channel& channel, const std::string& cause, int culprit) {
  channel.condemn(cause, culprit);
  channel.investigate("init_process_group");
}

Descriptor listen_as_master(const Job& job) {
  const std::vector<Endpoint> choices = resolve(job.master_addr, job.master_port);
  try {
    return listen_on(choices);
  } catch (const Error& error) {
    fail(error.what(), "; MASTER_ADDR must be an address of rank 0's machine, and the port a free one, ",
         "which LOCKSTEP_PORT can set");
  }
}

/// Why a guest cannot be in this job, or nothing.
std::string objection(const Job& job, const Message& hello, const std::vector<int>& missing) {
  const int64_t rank = hello.number(1);
  if (hello.number(2) != job.world_size) {
    return concat("rank ", rank, " was started with a world size of ", hello.number(2), ", but rank 0 with ",
                  job.world_size);
  }
  if (std::ranges::find(missing, rank) == missing.end())
    return concat("two processes claim to be rank ", rank, "; give each machine its own --node-rank");
  return {};
}

void host_meeting(Channel& channel, Deadline deadline) {
  const Job& job = channel.job();
  std::vector<Link> links(job.world_size);
  std::vector<int> missing;
  for (int rank = 1; rank < job.world_size; ++rank) missing.push_back(rank);
  Message addresses{Kind::Addresses, std::vector<std::string>(2 * links.size())};
  const auto call_off = [&](const std::string& cause, int culprit) {
    for (Link& link : links) link.send({Kind::Verdict, {cause, std::to_string(culprit)}});
    give_up(channel, cause, culprit);
  };

  // The door closes before anyone can go on to make the next group, and knock on it again.
  for (Door door(job, listen_as_master(job)); !missing.empty();) {
    std::vector<pollfd> interests;
    interests.reserve(links.size());
    for (const Link& link : links) interests.push_back(link.interest());
    for (Guest& guest : door.admit(deadline, interests)) {
      guest.link.send({Kind::Welcome});
      if (const std::string problem = objection(job, guest.hello, missing); !problem.empty()) {
        guest.link.send({Kind::Verdict, {problem}});
        call_off(problem, -1);
      }
      const int64_t rank = guest.hello.number(1);
      std::erase(missing, rank);
      addresses.fields[2 * rank] = remote_endpoint(guest.link.socket()).host;
      addresses.fields[2 * rank + 1] = guest.hello.text(3);
      links[rank] = std::move(guest.link);
    }
    bool time_is_up = Clock::now() >= deadline;
    for (Link& link : links) time_is_up |= link.receive().has_value();
    if (time_is_up && !missing.empty()) {
      call_off(concat(name_ranks(missing), " never started, or could not reach ", door.endpoint(),
                      " with this job's token within the timeout of ", job.timeout.count(), " s"),
               missing.front());
    }
  }

  // A death is announced only now, so that those who came after it hear of it too.
  for (int rank = 1; rank < job.world_size; ++rank) {
    if (!links[rank].is_open()) call_off(concat("rank ", rank, " died while the others were starting"), rank);
  }
  for (Link& link : links) link.send(addresses);
  for (int rank = 1; rank < job.world_size; ++rank) channel.attach(rank, std::move(links[rank]));
}

/// Returns the link to rank 0, and a listener for the higher ranks on the interface that leads to it.
std::pair<Link, Descriptor> report_to_master(Channel& channel, Deadline deadline) {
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
      Descriptor listener = listen_on({{local_endpoint(link.socket()).host, 0}});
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
    master.send({Kind::Impatient});
    answer = master.await(after(kReplyTime));
  }
  if (!answer)
    give_up(channel,
            concat("rank 0 ", master.is_open() ? "stalled" : "died", " while the others were starting"), 0);
  if (answer->kind != Kind::Addresses) give_up(channel, answer->text(0), static_cast<int>(answer->number(1)));
  return std::move(*answer);
}

void join_meeting(Channel& channel, Deadline deadline) {
  const Job& job = channel.job();
  auto [master, listener] = report_to_master(channel, deadline);
  Door door(job, std::move(listener));
  master.trust();
  const Message addresses = await_addresses(channel, master, deadline);
  channel.attach(0, std::move(master));

  // From here on rank 0 watches everyone, and its verdict names the first to fail. So this rank's own waits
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
      give_up(channel, concat(name_ranks(missing), " did not connect to ", door.endpoint()), missing.front());
    for (Guest& guest : door.admit(after(kRetryTime))) {
      const int64_t rank = guest.hello.number(1);
      if (std::erase(missing, rank) != 0) channel.attach(static_cast<int>(rank), std::move(guest.link));
    }
  }
}

}  // namespace

void meet(Channel& channel) {
  const Deadline deadline = after(channel.job().timeout);
  return channel.job().rank == 0 ? host_meeting(channel, deadline) : join_meeting(channel, deadline);
}

}  // namespace lockstep::detail
