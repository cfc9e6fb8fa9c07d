#pragma once

#include <cstdint>
#include <memory>

#include <cuda_runtime_api.h>

#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels::cuda {

class Event;

/// A queue of work on one device, unordered with every other. Copies refer to the same queue.
class Stream {
 public:
  /// Leaves `device` current.
  explicit Stream(Device device);

  cudaStream_t handle() const { return handle_.get(); }
  Device device() const { return device_; }
  /// Unlike the handle, never used again for another stream.
  uintptr_t id() const { return id_; }
  int multiprocessors() const { return multiprocessors_; }

  /// Holds back later work until `event`. The host does not wait.
  void wait(const Event& event) const;
  /// Blocks the host until what is queued is done. Leaves the device current.
  void synchronize() const;

 private:
  std::shared_ptr<CUstream_st> handle_;
  Device device_;
  uintptr_t id_;
  int multiprocessors_ = 0;
};

/// The point that a stream's queue had reached when the event was made. Destroying one makes no CUDA call.
class Event {
 public:
  /// Leaves the stream's device current.
  explicit Event(const Stream& stream);

  cudaEvent_t handle() const { return handle_.get(); }
  /// Whether the device has passed that point. It waits for no work, but can wait for a lock in the driver.
  bool done() const;
  /// Blocks the host until it has. Throws if a `Watcher` of the device gives up.
  void synchronize() const;

 private:
  struct Recycle {
    Device device;
    void operator()(cudaEvent_t event) const;
  };

  Device device() const { return handle_.get_deleter().device; }

  std::unique_ptr<CUevent_st, Recycle> handle_;
};

/// Sends this thread's work for one device to `stream` instead of the compute stream that all threads
/// share. Ordering the two, with events and `record_stream`, is up to the caller.
class [[nodiscard]] StreamGuard {
 public:
  explicit StreamGuard(Stream stream);
  ~StreamGuard();
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;

 private:
  friend Stream& activate(Device device);

  Stream stream_;
  StreamGuard* outer_;
};

}  // namespace lockstep::kernels::cuda
