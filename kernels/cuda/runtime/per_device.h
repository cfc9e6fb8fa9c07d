#pragma once

#include <map>
#include <mutex>
#include <vector>

#include <lockstep/kernels/device.h>

namespace lockstep::kernels::cuda {

/// The process's one `T(device)`. It is never destroyed, because CUDA may not be called after `main`.
template <class T>
T& per_device(Device device) {
  struct Instances {
    std::mutex mutex;
    std::map<int, T> by_index;
  };
  static auto* const instances = new Instances;
  const std::lock_guard lock(instances->mutex);
  return instances->by_index.try_emplace(device.index(), device).first->second;
}

/// A device's handles that are reused instead of destroyed. It is reached through `per_device`.
template <class Handle>
class SpareHandles {
 public:
  explicit SpareHandles(Device /*device*/) {}

  /// The one that was given back last, or else the result of `make`, which runs without the lock.
  template <class Make>
  Handle take(const Make& make) {
    if (const std::lock_guard lock(mutex_); !handles_.empty()) {
      Handle handle = handles_.back();
      handles_.pop_back();
      return handle;
    }
    return make();
  }

  void give_back(const Handle& handle) {
    const std::lock_guard lock(mutex_);
    handles_.push_back(handle);
  }

 private:
  std::mutex mutex_;
  std::vector<Handle> handles_;
};

}  // namespace lockstep::kernels::cuda
