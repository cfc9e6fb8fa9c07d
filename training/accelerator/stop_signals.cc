#include <atomic>
#include <csignal>
#include <mutex>

#include <lockstep/training/accelerator/stop_signals.h>

namespace lockstep::detail {
namespace {

// Signals belong to the process, so this state has to as well.
std::atomic<bool> terminated;
std::atomic<bool> interrupted;
static_assert(std::atomic<bool>::is_always_lock_free, "the handler uses them");

std::mutex mutex;
int holders = 0;
struct sigaction previous_terminate;
struct sigaction previous_interrupt;

void note(int number) {
  if (number == SIGTERM) {
    terminated = true;
  } else if (interrupted.exchange(true)) {
    std::signal(SIGINT, SIG_DFL);
    std::raise(SIGINT);
  }
}

}  // namespace

StopSignals::StopSignals() {
  const std::lock_guard lock(mutex);
  if (holders++ > 0) return;
  terminated = interrupted = false;
  struct sigaction action = {};
  action.sa_handler = note;
  action.sa_flags = SA_RESTART;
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
