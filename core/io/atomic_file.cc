#include <cstdio>
#include <cstring>

#include <fcntl.h>
#include <sys/stat.h>

#include <lockstep/core/io/atomic_file.h>
#include <lockstep/core/io/files.h>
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
  for (int attempt = 0; !file_; ++attempt) {
    temporary_ = destination_.parent_path() / concat(".lockstep-", getpid(), '-', attempt, ".tmp");
    // A private file must not become readable by being saved again.
    file_ = FileDescriptor(open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                                replaces ? old.st_mode & 0777U : 0666U));
    check(file_ || errno == EEXIST);
  }
}

AtomicFile::~AtomicFile() {
  file_ = {};
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(const void* data, size_t size) {
  check(file_.write_all({static_cast<const char*>(data), size}));
}

void AtomicFile::commit() {
  check(fsync(file_.get()) == 0);
  check(close(file_.release()) == 0);
  check(std::rename(temporary_.c_str(), destination_.c_str()) == 0);
  temporary_.clear();
  if (const std::error_code error = sync_folder(destination_.parent_path())) refuse(error.message());
}

void AtomicFile::refuse(const std::string& reason) const {
  fail(op_, ": cannot write '", path_.string(), "': ", reason);
}

void AtomicFile::check(bool succeeded) const {
  if (!succeeded) refuse(std::strerror(errno));
}

void write_atomically(const char* op, const std::filesystem::path& path, std::string_view bytes) {
  AtomicFile file(op, path);
  file.write(bytes.data(), bytes.size());
  file.commit();
}

}  // namespace lockstep::detail
