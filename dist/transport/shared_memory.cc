#include <algorithm>
#include <filesystem>
#include <random>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <lockstep/dist/transport/shared_memory.h>
#include <lockstep/kernels/runtime/environment.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

FileDescriptor make_block(const std::string& name, size_t bytes) {
  if (is_switched_on("LOCKSTEP_NO_SHARED_MEMORY")) return {};
  // A block larger than the limit on file sizes would raise SIGXFSZ.
  if (rlimit limit = {}; getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < bytes) return {};
  FileDescriptor file(memfd_create(name.c_str(), MFD_CLOEXEC));
  return file && ftruncate(file.get(), static_cast<off_t>(bytes)) == 0 ? std::move(file) : FileDescriptor();
}

/// On another machine or in another container, the path leads nowhere, or to something with another name.
FileDescriptor open_block(const std::string& path, const std::string& name) {
  std::error_code error;
  if (std::filesystem::read_symlink(path, error) != concat("/memfd:", name, " (deleted)")) return {};
  return FileDescriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC));
}

std::shared_ptr<char> map_block(const FileDescriptor& file, size_t bytes, int access) {
  void* data = file ? mmap(nullptr, bytes, access, MAP_SHARED, file.get(), 0) : MAP_FAILED;
  if (data == MAP_FAILED) return nullptr;
  return {static_cast<char*>(data), [bytes](char* block) { munmap(block, bytes); }};
}

}  // namespace

SharedMemory::SharedMemory(Channel& channel, size_t bytes) {
  const char* op = "init_process_group";
  const Job& job = channel.job();
  std::random_device entropy;
  const std::string name = concat("lockstep-", entropy(), '-', entropy());
  const FileDescriptor own = make_block(name, bytes);
  const std::vector<Channel::Call> offers =
      channel.exchange({op, concat(channel.host(), ' ', getpid(), ' ', own.get(), ' ', name)}, job.timeout);
  for (int rank = 0; rank < job.world_size; ++rank) {
    std::string host, their_name;
    int64_t process = 0, number = 0;
    std::istringstream(offers[rank].payload) >> host >> process >> number >> their_name;
    if (host != channel.host()) break;
    blocks_.push_back(
        rank == job.rank
            ? map_block(own, bytes, PROT_READ | PROT_WRITE)
            : map_block(open_block(concat("/proc/", process, "/fd/", number), their_name), bytes, PROT_READ));
  }
  const bool has_all = std::ssize(blocks_) == job.world_size && std::ranges::count(blocks_, nullptr) == 0;
  const std::vector<Channel::Call> answers = channel.exchange({op, has_all ? "all" : ""}, job.timeout);
  if (std::ranges::count(answers, "all", &Channel::Call::payload) < job.world_size) blocks_.clear();
}

}  // namespace lockstep::detail
