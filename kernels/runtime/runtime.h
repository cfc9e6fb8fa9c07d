#pragma once

// Memory and transfers: what a device offers besides kernels.

#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <lockstep/kernels/device.h>
#include <lockstep/kernels/runtime/fault.h>

struct CUstream_st;  // NOLINT(readability-identifier-naming): CUDA's name

namespace lockstep::kernels {

struct Allocation {
  void* data = nullptr;
  size_t bytes = 0;
  void* block = nullptr;  ///< the allocator's own record
};

/// A copy to the host that is on its way.
class PendingRead {
 public:
  virtual ~PendingRead() = default;
  /// Waits for this copy, but for nothing queued after it, and returns the bytes.
  virtual const void* wait() = 0;
};

class Runtime {
 public:
  virtual ~Runtime() = default;

  /// Uninitialised memory, aligned to 64 bytes or more. Throws `OutOfMemoryError`.
  virtual Allocation allocate(size_t bytes) = 0;
  virtual void release(const Allocation& allocation) noexcept = 0;
  virtual MemoryStats memory_stats() = 0;
  virtual void empty_cache() = 0;

  virtual void zero(void* data, size_t bytes) = 0;
  /// Copies from the host without waiting for the device. `source` may be reused at once.
  virtual void write(void* data, const void* source, size_t bytes) = 0;
  /// The one blocking read. It raises this thread's pending fault, if there is one.
  virtual void read(void* destination, const void* data, size_t bytes) = 0;
  virtual std::unique_ptr<PendingRead> start_read(const void* data, size_t bytes) = 0;

  /// This thread's fault record, in the device's memory.
  virtual Fault* fault() = 0;

  void synchronize() { read(nullptr, nullptr, 0); }
};

Runtime& runtime(Device device);

/// Follows a kernel that checks indices. The CPU can raise a bad one at once; a GPU is not waited for.
inline void raise_known_fault(Device device) {
  if (device.is_cpu()) runtime(device).synchronize();
}

/// Whether an array that steps use again and again should keep its address. A GPU's tables and graphs hold
/// it.
inline bool needs_stable_addresses(Device device) { return device.is_cuda(); }

/// Owns device memory.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Runtime& owner, size_t bytes) : owner_(&owner), allocation_(owner.allocate(bytes)) {}
  Buffer(Device device, size_t bytes) : Buffer(runtime(device), bytes) {}
  Buffer(Buffer&& other) noexcept
      : owner_(std::exchange(other.owner_, nullptr)), allocation_(std::exchange(other.allocation_, {})) {}
  Buffer& operator=(Buffer other) noexcept {
    std::swap(owner_, other.owner_);
    std::swap(allocation_, other.allocation_);
    return *this;
  }
  ~Buffer() {
    if (owner_ != nullptr) owner_->release(allocation_);
  }

  template <class T = void>
  T* data() const {
    return static_cast<T*>(allocation_.data);
  }
  const Allocation& allocation() const { return allocation_; }

  /// Makes this at least `bytes` long on `device`. Returns whether that lost the contents.
  bool reserve(Device device, size_t bytes);

 private:
  Runtime* owner_ = nullptr;
  Allocation allocation_;
};

/// A host table kept in device memory, and sent again only when it changes.
class DeviceTable {
 public:
  /// Rows are compared as bytes, so they must have no padding.
  template <class Row>
  const Row* assign(Device device, const std::vector<Row>& rows) {
    return static_cast<const Row*>(assign_bytes(device, rows.data(), rows.size() * sizeof(Row)));
  }

 private:
  const void* assign_bytes(Device device, const void* rows, size_t bytes);

  Buffer buffer_;
  std::vector<char> sent_;
};

[[noreturn]] void raise_out_of_memory(Device device, size_t bytes, const MemoryStats& stats,
                                      const std::string& more = "");

struct FoundGpus {
  int count = 0;
  std::string why_none;
};

// Defined in cpu/runtime.cc, and in cuda/runtime/: find_gpus.cc, runtime.cc and stream.cc.

namespace cpu {
Runtime& runtime();
}

/// See the public `current_stream`.
CUstream_st* stream_of(Device device);

namespace cuda {
class Stream;
FoundGpus find_gpus();
Runtime& runtime(Device device);
/// Makes `device` current, and returns the stream on which this thread queues work for it.
Stream& activate(Device device);
/// The same, as a `cudaStream_t`.
CUstream_st* stream_handle(Device device);
}  // namespace cuda

}  // namespace lockstep::kernels
