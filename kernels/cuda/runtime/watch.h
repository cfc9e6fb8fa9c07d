#pragma once

// A stream that waits for another process may wait for ever, so the host must not block on it.

#include <chrono>
#include <exception>
#include <memory>

#include <lockstep/kernels/device.h>

namespace lockstep::kernels::cuda {

/// Looks after work on one device that only other processes can finish.
class Watcher {
 public:
  virtual ~Watcher() = default;
  /// Whether any such work is unfinished. Throws if some was given up, which leaves garbage in its memory.
  /// Any thread may call it, also from inside the allocator, so it must free no device memory.
  virtual bool poll() = 0;
};

/// From now on, host waits for `device` poll `watcher` rather than block.
void watch(Device device, std::shared_ptr<Watcher> watcher);
/// The device's next host wait throws `unreported`, if there is one.
void unwatch(Device device, const Watcher& watcher, const std::exception_ptr& unreported);

bool is_watched(Device device);
/// `Watcher::poll` of all the device's watchers.
bool poll_watchers(Device device);
/// Polls until no watched work is left. It goes before a call that may wait for the whole device.
void await_watchers(Device device);

/// The rests in a polling loop. They grow with the wait, so that a short one is hardly prolonged.
class Backoff {
 public:
  void rest() const;

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace lockstep::kernels::cuda
