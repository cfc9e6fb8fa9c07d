#pragma once

#include <csignal>
#include <map>
#include <optional>

#include <lockstep/dist/control/socket.h>
#include <lockstep/kernels/error.h>

namespace lockstep::launcher {

/// Changes to the environment. A variable without a value is removed.
using Variables = std::map<std::string, std::optional<std::string>>;

/// The program could not be started.
struct StartError : Error {
  StartError(const std::string& message, int status) : Error(message), status(status) {}
  int status;  ///< as a shell would give it
};

/// A process that kills the ranks' process groups if the launcher ends without having done so.
class Guardian {
 public:
  Guardian();
  ~Guardian();

  void watch(pid_t group) const { tell(group); }
  void forget(pid_t group) const { tell(-group); }

 private:
  void tell(pid_t message) const;

  detail::FileDescriptor pipe_;
  pid_t pid_;
};

struct ProcessOptions {
  std::vector<std::string> command;
  Variables variables;
  bool reads_input;  ///< if not, its standard input is empty
  sigset_t signal_mask;
};

/// A program in a session of its own: the terminal's signals reach it only through the launcher, and so only
/// once, and all that it starts can be ended with it.
class Process {
 public:
  Process(const ProcessOptions& options, const Guardian& guardian);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  /// Kills the process group, and waits until it is gone.
  ~Process();

  pid_t pid() const { return pid_; }
  /// As from `waitpid`. Unset while it runs.
  std::optional<int> status() const { return status_; }
  /// Signals the process group, unless the process has ended.
  void signal(int number) const;
  /// For a process that has exited but not been waited for. Kills what it left running.
  void reap();

 private:
  const Guardian& guardian_;
  pid_t pid_;
  std::optional<int> status_;
};

}  // namespace lockstep::launcher
