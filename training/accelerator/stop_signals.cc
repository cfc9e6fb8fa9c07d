#include <atomic>
#include <chrono>
#include <csignal>
#include <mutex>

#include <unistd.h>

#include <lockstep/training/accelerator/stop_signals.h>

namespace lockstep::detail {
namespace {

// Signals belong to the process, so this state has to as well.
std::atomic<bool> terminated;
std::atomic<bool> interrupted;
std::atomic<std::chrono::steady_clock::time_point> interrupted_at;
static_assert(decltype(interrupted_at)::is_always_lock_free, "the handler uses them");

std::mutex mutex;
int holders = 0;
struct sigaction previous_terminate;
struct sigaction previous_interrupt;

/// `timeout` and other programs signal both a process and its group, so one interrupt can arrive twice.
bool is_echo(const siginfo_t& info) {
  constexpr std::chrono::milliseconds kLatestEcho{500};
  return info.si_code == SI_USER && info.si_pid != getpid() &&
         std::chrono::steady_clock::now() - interrupted_at.load() < kLatestEcho;
}

void note(int number, siginfo_t* info, void* /*context*/) {
  if (number == SIGTERM) {
    terminated = true;
    return;
  }
  // The time comes first, since another thread may be handling the echo already.
  if (!interrupted) interrupted_at = std::chrono::steady_clock::now();
  if (!interrupted.exchange(true) || is_echo(*info)) return;
  std::signal(SIGINT, SIG_DFL);
  std::raise(SIGINT);
}

}  // namespace

StopSignals::StopSignals() {
  const std::lock_guard lock(mutex);
  if (holders++ > 0) return;
  terminated = interrupted = false;
  struct sigaction action = {};
  action.sa_sigaction = note;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  sigaction(SIGTERM, &action, &previous_terminate);
  sigaction(SIGINT, &action, &previous_interrupt);
}

StopSignals::~StopSignals() {
  const std::lock_guard lock(mutex);
  if (--holders > 0) return;
  sigaction(SIGTERM, &previous_terminate, nullptr);
  sigaction(SIGINT, &previous_interrupt, nullptr);
}

bool StopSignals::received() const { return terminated || interrupted; }

}  // namespace lockstep::detail
