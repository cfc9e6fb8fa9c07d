#include "support/ranks.h"

#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <thread>

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <lockstep/dist/control/socket.h>
#include <lockstep/kernels/runtime/fail.h>

#include "support/device.h"

namespace emulator {
/// Has an address only in a program that is linked with the emulator.
[[gnu::weak]] extern bool checked_build;
}  // namespace emulator

namespace lockstep::test {
namespace {

using detail::concat;
using Variables = std::map<std::string, std::string>;

constexpr const char* kCallVariable = "LOCKSTEP_TEST_CALL";
constexpr const char* kFolderVariable = "LOCKSTEP_TEST_FOLDER";
// Not 0, which a rank also returns if its test ends without reaching the call.
constexpr int kPassed = 70;
constexpr int kSkipped = 77;
constexpr dist::Seconds kCollectiveTimeout{240};
constexpr dist::Seconds kHangTime{600};

int calls_in_test = 0;
std::string test_folder;

bool ranks_share_a_gpu() { return device().is_cuda() && is_switched_on("LOCKSTEP_TEST_SHARE_GPU"); }

/// Holds the shared folder, and beside it the ranks' output.
std::string private_folder() {
  if (is_rank()) return std::getenv(kFolderVariable);
  if (test_folder.empty()) {
    std::string name = std::filesystem::temp_directory_path() / "lockstep-ranks-XXXXXX";
    if (mkdtemp(name.data()) == nullptr)
      detail::fail("cannot make ", name, ": ", detail::last_system_error());
    std::filesystem::create_directory(name + "/shared");
    test_folder = name;
  }
  return test_folder;
}

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

/// This program, running the current test.
class Child {
 public:
  Child(const Variables& variables, std::string log) : log_(std::move(log)) {
    const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
    std::vector<std::string> arguments{std::filesystem::read_symlink("/proc/self/exe"),
                                       concat("--gtest_filter=", test.test_suite_name(), '.', test.name()),
                                       "--gtest_also_run_disabled_tests", "--gtest_brief=1",
                                       device().is_cpu() ? "--device=cpu" : "--device=cuda"};
    std::vector<std::string> environment;
    for (const auto& [name, value] : variables) environment.push_back(concat(name, '=', value));
    for (char** entry = environ; *entry != nullptr; ++entry) {
      const std::string name(*entry, std::strcspn(*entry, "="));
      if (!variables.contains(name) && !name.starts_with("GTEST_")) environment.emplace_back(*entry);
    }
    const std::vector<char*> argv = pointers_to(arguments);
    const std::vector<char*> envp = pointers_to(environment);
    const detail::FileDescriptor output(open(log_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));

    const pid_t parent = getpid();
    pid_ = fork();
    if (pid_ < 0) detail::fail("cannot start a rank: ", detail::last_system_error());
    if (pid_ > 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(output.get(), STDOUT_FILENO);
    dup2(output.get(), STDERR_FILENO);
    if (getppid() == parent) execve("/proc/self/exe", argv.data(), envp.data());
    _exit(127);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (status_) return;
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  void wait(detail::Deadline deadline) {
    int status = 0;
    while (waitpid(pid_, &status, WNOHANG) != pid_) {
      if (detail::Clock::now() > deadline) return;
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    status_ = status;
  }

  bool exited_with(int code) const { return status_ && WIFEXITED(*status_) && WEXITSTATUS(*status_) == code; }

  std::string report() const {
    std::ostringstream text;
    if (!status_) {
      text << "hung";
    } else if (WIFSIGNALED(*status_)) {
      text << "died: " << strsignal(WTERMSIG(*status_));
    } else {
      text << (exited_with(0) ? "never reached the call" : exited_with(kSkipped) ? "skipped" : "failed");
    }
    text << ". Its output:\n" << std::ifstream(log_).rdbuf();
    return text.str();
  }

 private:
  std::string log_;
  pid_t pid_;
  std::optional<int> status_;
};

[[noreturn]] void run_as_rank(const std::function<void(int rank)>& body) {
  const testing::TestResult& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
  const int earlier = result.total_part_count();
  const int rank = std::stoi(std::getenv("RANK"));
  try {
    // On the emulator, each process has its own GPUs.
    if (device().is_cuda()) set_device(Device::cuda(ranks_share_a_gpu() ? 0 : rank % cuda_device_count()));
    body(rank);
    synchronize(device());
  } catch (const std::exception& error) {
    ADD_FAILURE() << "uncaught exception: " << error.what();
  }
  int status = kPassed;
  for (int i = earlier; i < result.total_part_count() && status != EXIT_FAILURE; ++i) {
    if (result.GetTestPartResult(i).skipped()) status = kSkipped;
    if (result.GetTestPartResult(i).failed()) status = EXIT_FAILURE;
  }
  std::exit(status);
}

void supervise(int world_size, int call, std::optional<int> victim) {
  if (device().is_cuda() && !ranks_share_a_gpu() && &emulator::checked_build == nullptr &&
      cuda_device_count() < world_size)
    GTEST_SKIP() << "it needs " << world_size << " GPUs, and there are " << cuda_device_count();

  const detail::FileDescriptor reserved = detail::bind_to({{"127.0.0.1", 0}});
  Variables variables{{kCallVariable, concat(call)},
                      {kFolderVariable, private_folder()},
                      {"WORLD_SIZE", concat(world_size)},
                      {"MASTER_ADDR", "127.0.0.1"},
                      {"LOCKSTEP_PORT", concat(detail::local_endpoint(reserved).port)},
                      {"LOCKSTEP_TOKEN", private_folder()},
                      {"LOCKSTEP_TIMEOUT", concat(kCollectiveTimeout.count())},
                      {"NCCL_SOCKET_IFNAME", "lo"},
                      {"NCCL_RAS_ENABLE", "0"},  // or each rank would try to listen on one fixed port
                      {"OMP_NUM_THREADS", "1"}};
  if (ranks_share_a_gpu()) variables["NCCL_NET"] = "Socket";
  std::map<int, Child> children;
  for (int rank = 0; rank < world_size; ++rank) {
    variables["RANK"] = variables["LOCAL_RANK"] = concat(rank);
    // NCCL refuses two ranks on one card of one host, so each passes for a host of its own.
    if (ranks_share_a_gpu()) variables["NCCL_HOSTID"] = concat("lockstep-rank-", rank);
    children.try_emplace(rank, variables, concat(private_folder(), "/rank", rank, ".log"));
  }

  const detail::Deadline deadline = detail::after(kHangTime);
  std::string skipped;
  for (auto& [rank, child] : children) {
    if (rank == victim) continue;
    child.wait(deadline);
    if (child.exited_with(kSkipped)) {
      skipped = concat("Rank ", rank, ' ', child.report());
    } else if (!child.exited_with(kPassed)) {
      ADD_FAILURE() << "Rank " << rank << " of " << world_size << ' ' << child.report();
    }
  }
  if (!skipped.empty()) GTEST_SKIP() << skipped;
}

}  // namespace

void on_processes(int world_size, const std::function<void(int rank)>& body, std::optional<int> victim) {
  const int call = calls_in_test++;
  if (!is_rank()) return supervise(world_size, call, victim);
  if (call == std::stoi(std::getenv(kCallVariable))) run_as_rank(body);
}

void on_ranks(int world_size, const std::function<void(const dist::ProcessGroup& group)>& body) {
  if (world_size > 1)
    return on_processes(world_size, [&](int /*rank*/) { body(dist::init_process_group()); });
  if (!is_rank()) body(dist::ProcessGroup());
}

bool is_rank() { return std::getenv(kCallVariable) != nullptr; }

std::string shared_folder() { return private_folder() + "/shared"; }

void forget_ranks() {
  calls_in_test = 0;
  std::error_code ignored;
  if (!test_folder.empty()) std::filesystem::remove_all(std::exchange(test_folder, {}), ignored);
}

int64_t count_entries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

}  // namespace lockstep::test
