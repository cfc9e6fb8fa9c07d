#pragma once

#include <map>
#include <mutex>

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

}  // namespace lockstep::kernels::cuda
