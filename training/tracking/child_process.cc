#include <array>
#include <csignal>

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <lockstep/core/io/files.h>
#include <lockstep/training/tracking/child_process.h>

namespace lockstep::detail {
namespace {

/// The arguments of `posix_spawn`, which unlike `fork` copies none of a large trainer's page tables.
class SpawnPlan {
 public:
  SpawnPlan() {
    posix_spawn_file_actions_init(&actions_);
    posix_spawnattr_init(&attributes_);
  }
  SpawnPlan(const SpawnPlan&) = delete;
  SpawnPlan& operator=(const SpawnPlan&) = delete;
  ~SpawnPlan() {
    posix_spawn_file_actions_destroy(&actions_);
    posix_spawnattr_destroy(&attributes_);
  }

  pid_t run(const std::vector<std::string>& command, int input) {
    check(posix_spawn_file_actions_adddup2(&actions_, input, STDIN_FILENO));
    check(posix_spawn_file_actions_addopen(&actions_, STDOUT_FILENO, "/dev/null", O_WRONLY, 0));
    // Gloo's sockets and a user's files do not close themselves at an exec. A rank's socket that stayed open
    // in the child would hide the rank's death from the others.
    std::error_code error;
    for (const std::string& name : list_folder("/proc/self/fd", error)) {
      const int number = std::stoi(name);
      if (number > STDERR_FILENO) check(posix_spawn_file_actions_addclose(&actions_, number));
    }
    check(error.value());

    sigset_t signals;
    sigemptyset(&signals);
    check(posix_spawnattr_setsigmask(&attributes_, &signals));
    sigfillset(&signals);
    check(posix_spawnattr_setsigdefault(&attributes_, &signals));
    check(posix_spawnattr_setflags(&attributes_,
                                   POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF));

    std::vector<char*> words;
    words.reserve(command.size() + 1);
    for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
    words.push_back(nullptr);
    pid_t pid = 0;
    check(posix_spawnp(&pid, words[0], &actions_, &attributes_, words.data(), environ));
    return pid;
  }

 private:
  static void check(int error) {
    if (error != 0) throw std::system_error(error, std::generic_category());
  }

  posix_spawn_file_actions_t actions_;
  posix_spawnattr_t attributes_;
};

}  // namespace

ChildProcess::ChildProcess(const std::vector<std::string>& command) {
  // Unlike a pipe, a socket can be written without the risk of SIGPIPE.
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw std::system_error(last_error());
  socket_ = FileDescriptor(ends[0]);
  const FileDescriptor other_end(ends[1]);
  pid_ = SpawnPlan().run(command, other_end.get());
}

std::string ChildProcess::end() {
  const pid_t pid = std::exchange(pid_, 0);
  if (pid == 0) return "has ended";
  kill(-pid, SIGKILL);
  int status = 0;
  while (waitpid(pid, &status, 0) < 0) {
    // A program that ignores SIGCHLD gets no status.
    if (errno != EINTR) return "has ended";
  }
  return WIFEXITED(status) ? "exited with status " + std::to_string(WEXITSTATUS(status))
                           : "was killed by signal " + std::to_string(WTERMSIG(status));
}

}  // namespace lockstep::detail
