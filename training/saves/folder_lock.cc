#include <map>
#include <mutex>

#include <sys/file.h>

#include <lockstep/core/io/file_descriptor.h>
#include <lockstep/kernels/runtime/fork.h>
#include <lockstep/training/saves/folder_lock.h>

namespace lockstep::detail {

class FolderLock {
 public:
  FileDescriptor folder;
  ProcessMark process = {};
};

std::shared_ptr<const FolderLock> lock_folder(const std::filesystem::path& folder, bool may_share) {
  // Locks belong to the process, so their list has to as well.
  static std::mutex mutex;
  static std::map<std::pair<dev_t, ino_t>, std::weak_ptr<const FolderLock>> held;

  auto lock = std::make_shared<FolderLock>(
      FolderLock{FileDescriptor(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC))});
  struct stat status = {};
  if (fstat(lock->folder.get(), &status) != 0) return lock;  // writing will say what is wrong
  const std::lock_guard guard(mutex);
  std::erase_if(held, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<const FolderLock>& entry = held[{status.st_dev, status.st_ino}];
  if (auto existing = entry.lock(); existing && !existing->process.is_inherited())
    return may_share ? existing : nullptr;
  // A file system without locks fails in another way, and is trusted.
  if (flock(lock->folder.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return nullptr;
  ForkState::get().close_in_children(lock->folder.get());
  entry = lock;
  return lock;
}

}  // namespace lockstep::detail
