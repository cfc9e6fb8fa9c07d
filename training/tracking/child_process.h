#pragma once

#include <string>
#include <vector>

#include <sys/types.h>

#include <lockstep/core/io/file_descriptor.h>

namespace lockstep::detail {

/// A helper process in a session of its own, so that Ctrl-C does not reach it. Its standard input is a
/// socket that serves as a pipe in both directions, and its standard output is discarded. It gets our
/// environment and our standard error, and no other descriptor.
class ChildProcess {
 public:
  /// The first word is looked up in the `PATH`. Throws `std::system_error` if it cannot be run.
  explicit ChildProcess(const std::vector<std::string>& command);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess() { end(); }

  /// Our end of the socket.
  int socket() const { return socket_.get(); }
  /// Kills what is left of the process and its group, and says how it ended, as in "exited with status 1".
  std::string end();

 private:
  FileDescriptor socket_;
  pid_t pid_ = 0;  ///< 0 after `end`
};

}  // namespace lockstep::detail
