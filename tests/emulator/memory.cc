#include "emulator/memory.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <map>
#include <new>
#include <utility>

#include "emulator/arena.h"
#include "emulator/counting.h"
#include "emulator/crashes.h"
#include "emulator/settings.h"
#include "emulator/state.h"
#include "emulator/streams.h"

namespace emulator {
namespace {

constexpr size_t kDefaultTotalBytes = size_t{8} << 30;
constexpr size_t kTotalBytesInDryRuns = size_t{256} << 30;
constexpr std::align_val_t kPinnedAlignment{kAllocationAlignment};

struct Memory {
  Memory() {
    arena.set_accessible(!settings().protect_device_memory);
    explain_crashes();
  }

  Arena arena;
  std::map<const void*, Allocation> allocations;
  std::array<size_t, kDeviceCount> used{};
  /// Poisoned when stream work next runs, which spares cudaMalloc two changes of protection.
  std::vector<const void*> fresh;
  std::deque<Allocation*> freed;
  size_t freed_bytes = 0;
  int64_t allocations_made = 0;
  std::vector<AllocationId> required;
};

Memory& memory() { return immortal<Memory>(); }

Allocation* allocation_at_or_before(const void* address) {
  const auto after = memory().allocations.upper_bound(address);
  return after == memory().allocations.begin() ? nullptr : &std::prev(after)->second;
}

}  // namespace

bool Allocation::is_written(const void* address, size_t bytes) const {
  return written.empty() || std::memchr(&written[offset_of(address)], 0, bytes) == nullptr;
}

void Allocation::set_written(const void* address, size_t bytes, bool value) {
  if (!written.empty()) std::memset(&written[offset_of(address)], value ? 1 : 0, bytes);
}

bool AllocationId::is_live() const {
  const Allocation* allocation = find_allocation(begin);
  return allocation != nullptr && allocation->number == number && !allocation->is_freed();
}

void note_required(const Allocation& allocation) {
  memory().required.push_back({allocation.begin, allocation.number});
}

std::vector<AllocationId> take_required() { return std::exchange(memory().required, {}); }

void* allocate(int device, size_t size) {
  Allocation allocation{.size = size, .device = device, .number = ++memory().allocations_made};
  if (device == kHost) {
    if (size > kDefaultTotalBytes) return nullptr;
    allocation.begin = static_cast<std::byte*>(operator new(size, kPinnedAlignment));
    std::memset(allocation.begin, kPoison, size);
  } else {
    if (size > free_bytes(device)) return nullptr;
    allocation.begin = memory().arena.take(size);
    if (allocation.begin == nullptr) return nullptr;
    if (checked_build && mode == Mode::kCompute) allocation.written.resize(size);
    memory().used[device] += size;
    if (mode == Mode::kCompute) memory().fresh.push_back(allocation.begin);
  }
  std::byte* begin = allocation.begin;
  memory().allocations.emplace(begin, std::move(allocation));
  return begin;
}

void release(Allocation& allocation) {
  allocation.freed_after = state().counters.enqueued;
  if (allocation.device != kHost) memory().used[allocation.device] -= allocation.size;
  memory().freed.push_back(&allocation);
  memory().freed_bytes += allocation.size;
}

void recycle(int64_t finished) {
  auto& freed = memory().freed;
  for (; !freed.empty() && freed.front()->freed_after <= finished; freed.pop_front()) {
    const Allocation& allocation = *freed.front();
    const auto entry = memory().allocations.find(allocation.begin);
    memory().freed_bytes -= allocation.size;
    if (allocation.device == kHost) {
      operator delete(allocation.begin, kPinnedAlignment);
    } else {
      if (mode == Mode::kSampled) Arena::zero(allocation.begin, allocation.size);
      memory().arena.give_back(allocation.begin, allocation.size);
    }
    memory().allocations.erase(entry);
  }
}

size_t bytes_awaiting_recycling() { return memory().freed_bytes; }

size_t total_bytes() {
  const int64_t limit = state().faults.memory_limit;
  if (limit >= 0) return static_cast<size_t>(limit);
  return mode == Mode::kCompute ? kDefaultTotalBytes : kTotalBytesInDryRuns;
}

size_t free_bytes(int device) { return total_bytes() - std::min(total_bytes(), memory().used[device]); }

bool has_fewer_free_bytes(int device, int64_t needed) { return std::cmp_less(free_bytes(device), needed); }

Allocation* find_allocation(const void* address) {
  Allocation* allocation = allocation_at_or_before(address);
  return allocation && allocation->holds(address, 1) ? allocation : nullptr;
}

std::string describe_address(const void* address) {
  if (address == nullptr) return "null";
  const Allocation* near = allocation_at_or_before(address);
  if (near && near->offset_of(address) < near->size + kAllocationAlignment) {
    return concat("offset ", near->offset_of(address), " of a ", near->is_freed() ? "freed " : "", near->size,
                  "-byte allocation ",
                  near->device == kHost ? "in pinned memory" : concat("on device ", near->device));
  }
  return concat(is_device_address(address) ? "freed or unallocated device" : "host", " memory at ", address);
}

void expect_sparse_accesses() {
  memory().arena.use_small_pages();
  memory().arena.set_accessible(true);
}

void zero_device_memory() {
  const std::lock_guard lock(state().mutex);
  finish_everything();
  for (const auto& [begin, allocation] : memory().allocations) {
    if (allocation.device != kHost) Arena::zero(allocation.begin, allocation.size);
  }
}

bool is_device_address(const void* address) { return memory().arena.contains(address); }

DeviceMemoryAccess::DeviceMemoryAccess() {
  memory().arena.set_accessible(true);
  for (const void* begin : memory().fresh) {
    if (const Allocation* allocation = find_allocation(begin)) {
      std::memset(allocation->begin, kPoison, allocation->size);
    }
  }
  memory().fresh.clear();
}

DeviceMemoryAccess::~DeviceMemoryAccess() {
  // Protecting all that a dry run has allocated, after each of its calls, would take most of its time.
  memory().arena.set_accessible(!settings().protect_device_memory || mode != Mode::kCompute);
}

}  // namespace emulator
