// The books of device and pinned memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "emulator/report.h"

namespace emulator {

/// Fills whatever nobody has written. It is a NaN in every floating-point type.
inline constexpr int kPoison = 0xFF;

/// The `device` of pinned host memory.
inline constexpr int kHost = -1;

struct Allocation {
  static constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

  std::byte* begin = nullptr;
  size_t size = 0;
  int device = kHost;
  /// The last stream operation that was enqueued before the free, and so may still use the memory.
  int64_t freed_after = kNever;
  /// One flag per byte. Empty unless this is device memory in a checked build.
  std::vector<uint8_t> written = {};
  int64_t number = 0;  ///< Unlike the address, never used again.

  bool is_freed() const { return freed_after != kNever; }
  size_t offset_of(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(begin);
  }
  bool holds(const void* address, size_t bytes) const {
    return offset_of(address) < size && bytes <= size - offset_of(address);
  }
  bool is_written(const void* address, size_t bytes) const;
  void set_written(const void* address, size_t bytes, bool value);
};

/// Names an allocation that may be gone.
struct AllocationId {
  const void* begin;
  int64_t number;

  bool is_live() const;
};

/// Notes that the present API call will use `allocation`.
void note_required(const Allocation& allocation);
/// What was noted since this was last called.
std::vector<AllocationId> take_required();

/// Returns null when the device is full.
void* allocate(int device, size_t size);

/// Frees at once in the books, but keeps the bytes for the work that is already enqueued.
void release(Allocation& allocation);

/// Recycles the freed allocations that no operation after serial number `finished` may use.
void recycle(int64_t finished);
size_t bytes_awaiting_recycling();

size_t total_bytes();
/// Makes touching a little of a large array cost only a little of the host's memory.
void expect_sparse_accesses();
/// For sampled runs, after running what is pending: every allocation holds zeros again, as a new one does.
void zero_device_memory();

size_t free_bytes(int device);
/// For the faults in which a vendor's own allocation fails.
bool has_fewer_free_bytes(int device, int64_t needed);

/// The allocation around `address`, which may be freed but not yet recycled; or null.
Allocation* find_allocation(const void* address);

/// Says for an error message what lies at `address`.
std::string describe_address(const void* address);

bool is_device_address(const void* address);

/// Refuses with `status` unless the range lies in one live allocation of `device`.
template <class Status>
Allocation& require_device_memory(const void* address, size_t bytes, int device, Status status,
                                  const char* name) {
  Allocation* allocation = find_allocation(address);
  if (!allocation || allocation->is_freed() || allocation->device != device ||
      !allocation->holds(address, bytes)) {
    refuse(status, name, " needs ", bytes, " bytes on device ", device, ", but points to ",
           describe_address(address));
  }
  note_required(*allocation);
  return *allocation;
}

/// Stream work runs inside this scope. Outside it, device memory may be protected from the host.
class [[nodiscard]] DeviceMemoryAccess {
 public:
  DeviceMemoryAccess();
  ~DeviceMemoryAccess();
  DeviceMemoryAccess(const DeviceMemoryAccess&) = delete;
  DeviceMemoryAccess& operator=(const DeviceMemoryAccess&) = delete;
};

}  // namespace emulator
