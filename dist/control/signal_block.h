#pragma once

#include <csignal>
#include <initializer_list>

namespace lockstep::detail {

/// Blocks signals on this thread while it lives. Threads that start meanwhile keep the block for good: they
/// never run the user's handlers, and their writes to a closed socket fail instead of ending the process.
class [[nodiscard]] SignalBlock {
 public:
  SignalBlock() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int crash : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&blocked, crash);
    pthread_sigmask(SIG_BLOCK, &blocked, &previous_);
  }
  SignalBlock(const SignalBlock&) = delete;
  SignalBlock& operator=(const SignalBlock&) = delete;
  ~SignalBlock() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_;
};

}  // namespace lockstep::detail
