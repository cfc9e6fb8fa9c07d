#include <algorithm>
#include <filesystem>
#include <random>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <lockstep/dist/transport/gloo_mesh.h>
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

SharedMemory::SharedMemory(Channel& channel, const std::string& host, size_t bytes) {
  const Job& job = channel.job();
  const auto exchange = [&](const std::string& payload, const Merge& merge) {
    return channel.exchange(kFirstOnCpu, payload, job.timeout, merge);
  };
  const auto is_same_on_all = [&](const std::string& text) {
    const Merge blank_if_unequal = [](const std::string& a, const std::string& b) { return a == b ? a : ""; };
    return !exchange(text, blank_if_unequal).front().answer.payload.empty();
  };
  // Debian gives a machine's own name a second loopback address.
  if (!is_same_on_all(host.starts_with("127.") ? "loopback" : host)) return;

  std::random_device entropy;
  const std::string name = concat("lockstep-", entropy(), '-', entropy());
  const FileDescriptor own = make_block(name, bytes);
  for (const Call& offer : exchange(concat(getpid(), ' ', own.get(), ' ', name), {})) {
    std::string their_name;
    int64_t process = 0, number = 0;
    std::istringstream(offer.answer.payload) >> process >> number >> their_name;
    blocks_.push_back(
        offer.answer.rank == job.rank
            ? map_block(own, bytes, PROT_READ | PROT_WRITE)
            : map_block(open_block(concat("/proc/", process, "/fd/", number), their_name), bytes, PROT_READ));
  }
  const bool has_all = std::ssize(blocks_) == job.world_size && std::ranges::count(blocks_, nullptr) == 0;
  if (!is_same_on_all(has_all ? "all" : "")) blocks_.clear();
}

}  // namespace lockstep::detail
