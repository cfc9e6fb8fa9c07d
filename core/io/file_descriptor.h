#pragma once

// All inline, because lockstep-run uses it and does not link the library.

#include <cerrno>
#include <string_view>
#include <system_error>
#include <utility>

#include <fcntl.h>
#include <unistd.h>

namespace lockstep::detail {

/// `errno` as an error code.
inline std::error_code last_error() { return {errno, std::generic_category()}; }
/// The text of `errno`.
inline std::string last_system_error() { return last_error().message(); }

/// Owns an open file, socket or pipe. It is empty, and converts to false, if made from a failed call's -1.
class FileDescriptor {
 public:
  FileDescriptor() = default;
  /// If a standard stream is closed, a new file gets its number, and with it all that is printed. So it
  /// moves.
  explicit FileDescriptor(int number) : number_(number) {
    if (number < 0 || number > STDERR_FILENO) return;
    number_ = fcntl(number, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(number);
  }
  FileDescriptor(FileDescriptor&& other) noexcept : number_(other.release()) {}
  FileDescriptor& operator=(FileDescriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  /// Keeps `errno`, so that a function can return early and still leave the reason there.
  ~FileDescriptor() {
    const int error = errno;
    if (number_ >= 0) close(number_);
    errno = error;
  }

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }
  /// For a caller that closes it itself, to learn whether that failed.
  int release() { return std::exchange(number_, -1); }

  /// Goes on after a short write or a signal. False on failure, with the reason in `errno`.
  bool write_all(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = write(number_, bytes.data(), bytes.size());
      if (written < 0 && errno != EINTR) return false;
      if (written > 0) bytes.remove_prefix(static_cast<size_t>(written));
    }
    return true;
  }

 private:
  int number_ = -1;
};

}  // namespace lockstep::detail
