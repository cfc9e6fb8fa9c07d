#pragma once

// A child of `fork` has its parent's memory and descriptors, but only one of its threads. So whatever waits
// for a thread of ours has to know whether it is in the process that started that thread. All inline, because
// lockstep-run uses it and does not link the library.

#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

namespace lockstep::detail {

/// What this process hands on, or keeps from, its children.
class ForkState {
 public:
  static ForkState& get() {
    static auto* const state = new ForkState;  // never destroyed: a fork may come after `main`
    return *state;
  }

  /// The number of forks that lie between the first process and this one.
  int depth() const { return depth_; }

  using File = std::pair<dev_t, ino_t>;

  /// A child does not keep this socket or lock open. Otherwise nobody would notice the death of its parent.
  void close_in_children(int descriptor) { close_in_children(descriptor, file_of(descriptor)); }
  /// The same, as long as the number stands for `file`.
  void close_in_children(int descriptor, File file) {
    const std::lock_guard lock(mutex_);
    files_[descriptor] = file;
  }

 private:
  ForkState() {
    pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); }, [] { get().enter_child(); });
  }

  static File file_of(int descriptor) {
    struct stat status = {};
    return fstat(descriptor, &status) == 0 ? File(status.st_dev, status.st_ino) : File();
  }

  /// Each number stays taken, by something that can be neither read nor written, since its owner will close
  /// it.
  void enter_child() {
    ++depth_;
    const int nothing = files_.empty() ? -1 : open("/", O_PATH | O_CLOEXEC);
    for (const auto& [descriptor, file] : files_) {
      // It may have been closed long ago, and its number given to another file.
      if (file != File() && descriptor != nothing && file_of(descriptor) == file)
        dup3(nothing, descriptor, O_CLOEXEC);
    }
    if (nothing >= 0) close(nothing);
    mutex_.unlock();
  }

  std::atomic<int> depth_ = 0;
  std::mutex mutex_;
  std::map<int, File> files_;
};

/// Remembers the process in which it was made.
class ProcessMark {
 public:
  /// Whether this is a child of that process.
  bool is_inherited() const { return depth_ != ForkState::get().depth(); }

 private:
  int depth_ = ForkState::get().depth();
};

}  // namespace lockstep::detail
