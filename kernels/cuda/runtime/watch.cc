#include <algorithm>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include <lockstep/kernels/cuda/runtime/per_device.h>
#include <lockstep/kernels/cuda/runtime/watch.h>

namespace lockstep::kernels::cuda {
namespace {

struct Watchers {
  explicit Watchers(Device /*device*/) {}

  std::mutex mutex;
  std::vector<std::shared_ptr<Watcher>> all;
  std::exception_ptr unreported;
};

// A copy, because a poll that finds a failure takes its time.
std::vector<std::shared_ptr<Watcher>> current_watchers(Device device) {
  Watchers& watchers = per_device<Watchers>(device);
  const std::lock_guard lock(watchers.mutex);
  if (watchers.unreported) std::rethrow_exception(std::exchange(watchers.unreported, nullptr));
  return watchers.all;
}

}  // namespace

void watch(Device device, std::shared_ptr<Watcher> watcher) {
  Watchers& watchers = per_device<Watchers>(device);
  const std::lock_guard lock(watchers.mutex);
  watchers.all.push_back(std::move(watcher));
}

void unwatch(Device device, const Watcher& watcher, const std::exception_ptr& unreported) {
  Watchers& watchers = per_device<Watchers>(device);
  const std::lock_guard lock(watchers.mutex);
  std::erase_if(watchers.all, [&](const auto& entry) { return entry.get() == &watcher; });
  if (unreported) watchers.unreported = unreported;
}

bool is_watched(Device device) {
  Watchers& watchers = per_device<Watchers>(device);
  const std::lock_guard lock(watchers.mutex);
  return !watchers.all.empty();
}

bool poll_watchers(Device device) {
  bool unfinished = false;
  for (const auto& watcher : current_watchers(device)) unfinished |= watcher->poll();
  return unfinished;
}

void await_watchers(Device device) {
  for (const Backoff backoff; poll_watchers(device);) backoff.rest();
}

void Backoff::rest() const {
  using namespace std::chrono_literals;
  const auto waited = std::chrono::steady_clock::now() - start_;
  // The shortest sleep takes some 60 microseconds.
  if (waited < 200us) return std::this_thread::yield();
  std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 32, 2ms));
}

}  // namespace lockstep::kernels::cuda
