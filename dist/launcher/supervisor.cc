#include <algorithm>
#include <array>
#include <cstring>
#include <iostream>
#include <random>

#include <sched.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <lockstep/dist/launcher/process.h>
#include <lockstep/dist/launcher/supervisor.h>
#include <lockstep/kernels/runtime/environment.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::launcher {

using namespace detail;

namespace {

using Seconds = std::chrono::duration<double>;

constexpr int kDefaultPort = 29500;
/// After an interrupt, one rank may exit with an error status while another is still saving.
constexpr Seconds kTimeToSave{300};
constexpr int kInterruptsToKill = 3;
/// The usual status of a program that an interrupt has stopped.
constexpr int kStopped = 128 + SIGINT;

std::string random_text() {
  std::random_device source;
  return concat(std::hex, source(), source(), source(), source());
}

int usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
}

std::string describe(int status) {
  if (WIFEXITED(status)) return concat("exited with status ", WEXITSTATUS(status));
  return concat("was killed by signal ", WTERMSIG(status), " (", strsignal(WTERMSIG(status)), ")");
}

/// Takes the signals that concern the job as events.
class Signals {
 public:
  Signals() {
    // If it were inherited as ignored, the ranks' statuses would be lost.
    std::signal(SIGCHLD, SIG_DFL);
    sigset_t taken;
    sigemptyset(&taken);
    for (const int number : {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT})
      sigaddset(&taken, number);
    events_ = FileDescriptor(signalfd(-1, &taken, SFD_NONBLOCK | SFD_CLOEXEC));
    if (!events_) fail("cannot watch signals: ", last_system_error());
    sigaddset(&taken, SIGPIPE);
    sigprocmask(SIG_BLOCK, &taken, &original_mask_);
  }

  const sigset_t& original_mask() const { return original_mask_; }

  /// Nothing at the deadline.
  std::optional<int> next(Deadline deadline) const {
    pollfd interest{events_.get(), POLLIN, 0};
    signalfd_siginfo event{};
    if (!wait_for_events({&interest, 1}, deadline) || read(events_.get(), &event, sizeof event) <= 0)
      return {};
    return static_cast<int>(event.ssi_signo);
  }

 private:
  FileDescriptor events_;
  sigset_t original_mask_;
};

class Supervisor {
 public:
  explicit Supervisor(const Launch& launch) : launch_(launch) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    ProcessOptions options{launch.command, shared_variables(), false, signals_.original_mask()};
    for (int local_rank = 0; local_rank < launch.ranks_per_node; ++local_rank) {
      const int rank = launch.node_rank * launch.ranks_per_node + local_rank;
      options.variables["RANK"] = concat(rank);
      options.variables["LOCAL_RANK"] = concat(local_rank);
      options.reads_input = rank == 0;
      ranks_.try_emplace(rank, options, guardian_);
    }
  }

  int wait() {
    while (!running().empty()) {
      if (const std::optional<int> signal = signals_.next(deadline_)) handle(*signal);
      if (Clock::now() >= deadline_) stop_the_rest();
    }
    return failed_.empty() ? 0 : report();
  }

 private:
  Variables shared_variables() {
    int port = launch_.master_port.value_or(kDefaultPort);
    if (launch_.nodes == 1 && !launch_.master_port) {
      reserved_port_ = bind_to(resolve(launch_.master_addr, 0));
      port = local_endpoint(reserved_port_).port;
    }
    Variables variables{{"WORLD_SIZE", concat(launch_.nodes * launch_.ranks_per_node)},
                        {"LOCAL_WORLD_SIZE", concat(launch_.ranks_per_node)},
                        {"MASTER_ADDR", launch_.master_addr},
                        {"MASTER_PORT", concat(port)},
                        {"LOCKSTEP_LAUNCHER", mailbox_name_},
                        // From an outer job, these would send the ranks elsewhere.
                        {"LOCKSTEP_PORT", {}},
                        {"TORCHELASTIC_USE_AGENT_STORE", {}},
                        {"TORCHELASTIC_RUN_ID", {}}};
    if (launch_.nodes == 1) {
      variables["LOCKSTEP_TOKEN"] = random_text();
    } else if (!environment_variable("LOCKSTEP_TOKEN")) {
      say("anyone who reaches the port can join this job; set LOCKSTEP_TOKEN to the same secret on every "
          "machine");
    }
    if (!environment_variable("OMP_NUM_THREADS"))
      variables["OMP_NUM_THREADS"] = concat(std::max(1, usable_cores() / launch_.ranks_per_node));
    return variables;
  }

  std::vector<int> running() const {
    std::vector<int> ranks;
    for (const auto& [rank, process] : ranks_) {
      if (!process.status()) ranks.push_back(rank);
    }
    return ranks;
  }

  void signal_all(int number) const {
    for (const auto& [rank, process] : ranks_) process.signal(number);
  }

  void handle(int signal) {
    if (signal == SIGCHLD) return reap();
    if (signal == SIGTSTP) {
      // A process in a session of its own would ignore SIGTSTP.
      signal_all(SIGSTOP);
      raise(SIGSTOP);
      return;
    }
    const bool interrupts = signal == SIGINT || signal == SIGTERM;
    if (interrupts) ++interrupts_;
    signal_all(interrupts && interrupts_ >= kInterruptsToKill ? SIGKILL : signal);
  }

  void reap() {
    for (siginfo_t child{}; waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) == 0 && child.si_pid != 0;
         child = {}) {
      const auto found = std::ranges::find_if(ranks_, [&](const auto& entry) {
        return entry.second.pid() == child.si_pid && !entry.second.status();
      });
      if (found == ranks_.end()) {
        waitpid(child.si_pid, nullptr, 0);
        continue;
      }
      auto& [rank, process] = *found;
      process.reap();
      if (process.status() == 0 || terminated_) continue;
      if (failed_.empty())
        deadline_ = after(std::max(Seconds(launch_.grace), interrupts_ > 0 ? kTimeToSave : Seconds(0)));
      failed_.push_back(rank);
    }
  }

  void stop_the_rest() {
    reap();
    for (const int rank : running()) say(concat(terminated_ ? "killing" : "stopping", " rank ", rank));
    signal_all(terminated_ ? SIGKILL : SIGTERM);
    signal_all(SIGCONT);
    deadline_ = terminated_ ? Deadline::max() : after(Seconds(launch_.grace));
    terminated_ = true;
  }

  /// The rank that the first broken group blamed.
  std::optional<int> blamed_rank() const {
    std::array<char, 16> text{};
    int rank = 0;
    if (read(mailbox_.get(), text.data(), text.size() - 1) > 0 && std::istringstream(text.data()) >> rank)
      return rank;
    return {};
  }

  int report() const {
    const auto has_stopped = [&](int rank) {
      const int status = *ranks_.at(rank).status();
      return WIFEXITED(status) && WEXITSTATUS(status) == kStopped;
    };
    if (interrupts_ > 0 && !terminated_ && std::ranges::all_of(failed_, has_stopped)) {
      say("the ranks stopped on request");
      return kStopped;
    }
    // A rank that throws tells the others as it unwinds, so they may well exit before it does.
    const std::optional<int> culprit = blamed_rank();
    const int rank = culprit && std::ranges::count(failed_, *culprit) != 0 ? *culprit : failed_.front();
    const int status = *ranks_.at(rank).status();
    const std::string cause = culprit && culprit != rank ? concat(", after it lost rank ", *culprit) : "";
    say(concat("rank ", rank, " failed first: it ", describe(status), cause));
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }

  const Launch& launch_;
  Signals signals_;
  Guardian guardian_;
  std::string mailbox_name_ = "lockstep-run-" + random_text();
  FileDescriptor mailbox_ = open_mailbox(mailbox_name_);
  FileDescriptor reserved_port_;
  std::map<int, Process> ranks_;
  std::vector<int> failed_;  ///< in order, and without those that the launcher stopped
  Deadline deadline_ = Deadline::max();
  bool terminated_ = false;
  int interrupts_ = 0;
};

}  // namespace

int run(const Launch& launch) { return Supervisor(launch).wait(); }

void say(const std::string& text) { std::cerr << "lockstep-run: " + text + "\n"; }

}  // namespace lockstep::launcher
