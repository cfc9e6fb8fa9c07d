#include <array>
#include <cerrno>
#include <set>

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <lockstep/dist/launcher/process.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::launcher {

using namespace detail;

namespace {

constexpr int kNotExecutable = 126;
constexpr int kNotFound = 127;

struct Pipe {
  FileDescriptor reader;
  FileDescriptor writer;
};

Pipe make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot make a pipe: ", last_system_error());
  return {FileDescriptor(ends[0]), FileDescriptor(ends[1])};
}

pid_t fork_or_fail() {
  const pid_t pid = fork();
  if (pid < 0) fail("cannot start a process: ", last_system_error());
  return pid;
}

[[noreturn]] void run_guardian(const FileDescriptor& pipe) {
  // Out of reach of whatever is sent to the launcher's process group, or to processes with its name.
  setsid();
  prctl(PR_SET_NAME, "rank-guardian");
  std::set<pid_t> groups;
  for (pid_t message = 0; read(pipe.get(), &message, sizeof message) == sizeof message;) {
    if (message > 0) {
      groups.insert(message);
    } else {
      groups.erase(-message);
    }
  }
  for (const pid_t group : groups) kill(-group, SIGKILL);
  _exit(0);
}

/// Like `execvp`, which would hand a file of unknown format to the shell.
void execute(const std::string& program, char* const* arguments) {
  if (program.find('/') != std::string::npos) {
    execv(program.c_str(), arguments);
    return;
  }
  const char* path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "/usr/bin:/bin");
  int error = ENOENT;
  for (std::string folder; std::getline(folders, folder, ':');) {
    execv(concat(folder.empty() ? "." : folder, '/', program).c_str(), arguments);
    if (errno != ENOENT && errno != ENOTDIR) error = errno;
  }
  errno = error;
}

/// Returns only on failure. The launcher has one thread, so its child may do anything before `exec`.
void exec_in_child(const ProcessOptions& options) {
  if (!options.reads_input) {
    const FileDescriptor nothing(open("/dev/null", O_RDONLY));
    dup2(nothing.get(), STDIN_FILENO);
  }
  for (const auto& [name, value] : options.variables) {
    if (value) {
      setenv(name.c_str(), value->c_str(), 1);
    } else {
      unsetenv(name.c_str());
    }
  }
  std::vector<char*> arguments;
  arguments.reserve(options.command.size() + 1);
  for (const std::string& word : options.command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  sigprocmask(SIG_SETMASK, &options.signal_mask, nullptr);
  execute(options.command[0], arguments.data());
}

}  // namespace

Guardian::Guardian() {
  Pipe pipe = make_pipe();
  pid_ = fork_or_fail();
  if (pid_ == 0) {
    pipe.writer = {};
    run_guardian(pipe.reader);
  }
  pipe_ = std::move(pipe.writer);
}

Guardian::~Guardian() {
  pipe_ = {};
  waitpid(pid_, nullptr, 0);
}

void Guardian::tell(pid_t message) const {
  // If someone killed the guardian, the job goes on without it.
  pipe_.write_all({reinterpret_cast<const char*>(&message), sizeof message});
}

Process::Process(const ProcessOptions& options, const Guardian& guardian) : guardian_(guardian) {
  // A successful `exec` closes it.
  Pipe errors = make_pipe();
  const pid_t launcher = getpid();
  pid_ = fork_or_fail();
  if (pid_ == 0) {
    setsid();
    guardian.watch(getpid());
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() == launcher) exec_in_child(options);
    const int error = errno;
    _exit(write(errors.writer.get(), &error, sizeof error) < 0 ? kNotExecutable : kNotFound);
  }
  errors.writer = {};
  int error = 0;
  if (read(errors.reader.get(), &error, sizeof error) <= 0) return;
  reap();
  errno = error;
  throw StartError(concat("cannot run '", options.command[0], "': ", last_system_error()),
                   error == ENOENT ? kNotFound : kNotExecutable);
}

Process::~Process() {
  if (!status_) reap();
}

void Process::signal(int number) const {
  if (!status_) kill(-pid_, number);
}

void Process::reap() {
  // Until it is waited for, its number cannot go to another process.
  signal(SIGKILL);
  guardian_.forget(pid_);
  int status = 0;
  waitpid(pid_, &status, 0);
  status_ = status;
  // The launcher adopts orphans, so it can wait for them too.
  while (waitpid(-pid_, nullptr, 0) > 0) {
  }
}

}  // namespace lockstep::launcher
