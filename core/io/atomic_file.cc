#include <cerrno>
#include <cstdio>
#include <cstring>
#include <utility>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <lockstep/core/io/atomic_file.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {

AtomicFile::AtomicFile(const char* op, const std::filesystem::path& path) : op_(op), path_(path) {
  if (!path.has_filename()) refuse("that is not the name of a file");
  std::error_code error;
  destination_ = absolute(path, error);
  if (!error) destination_ = weakly_canonical(destination_, error);
  if (error) refuse(error.message());

  struct stat old = {};
  const bool replaces = stat(destination_.c_str(), &old) == 0;
  if (replaces && !S_ISREG(old.st_mode)) refuse("it exists and is not a regular file");
  for (int attempt = 0; descriptor_ < 0; ++attempt) {
    temporary_ = destination_.parent_path() / concat(".lockstep-", getpid(), '-', attempt, ".tmp");
    // A private file must not become readable by being saved again.
    descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                       replaces ? old.st_mode & 0777U : 0666U);
    check(descriptor_ >= 0 || errno == EEXIST);
  }
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(const void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t written = ::write(descriptor_, static_cast<const char*>(data) + done, size - done);
    check(written >= 0 || errno == EINTR);
    if (written > 0) done += static_cast<size_t>(written);
  }
}

void AtomicFile::commit() {
  check(fsync(descriptor_) == 0);
  check(close(std::exchange(descriptor_, -1)) == 0);
  check(std::rename(temporary_.c_str(), destination_.c_str()) == 0);
  temporary_.clear();
  // The new name is on disk only once its folder is. Not every folder can be opened or synced.
  descriptor_ = open(destination_.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor_ >= 0) check(fsync(descriptor_) == 0 || errno == EINVAL);
}

void AtomicFile::refuse(const std::string& reason) const {
  fail(op_, ": cannot write '", path_.string(), "': ", reason);
}

void AtomicFile::check(bool succeeded) const {
  if (!succeeded) refuse(std::strerror(errno));
}

}  // namespace lockstep::detail
