#include "emulator/arena.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include "emulator/report.h"

namespace emulator {
namespace {

constexpr size_t kCapacity = size_t{1} << 40;
constexpr size_t kHugePage = size_t{2} << 20;

// A slot rests until this much of its size is idle, so that a stale pointer finds no new owner at once.
constexpr size_t kRestingSlots = 32;
constexpr size_t kRestingBytes = size_t{1} << 20;

size_t slot_size(size_t size) { return std::bit_ceil(size + kAllocationAlignment); }

void protect(std::byte* begin, std::byte* end, bool accessible) {
  if (mprotect(begin, end - begin, accessible ? PROT_READ | PROT_WRITE : PROT_NONE) != 0) {
    fail("cannot change the protection of device memory");
  }
}

}  // namespace

Arena::Arena() {
  void* mapping =
      mmap(nullptr, kCapacity + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) fail("cannot reserve addresses for device memory");
  begin_ = static_cast<std::byte*>(mapping) + (0 - reinterpret_cast<uintptr_t>(mapping)) % kHugePage;
  // The cost of mprotect grows with the number of pages. This is only advice, so failure is harmless.
  madvise(begin_, kCapacity, MADV_HUGEPAGE);
  mapped_end_ = begin_;
  next_ = begin_ + kAllocationAlignment;
  ASAN_POISON_MEMORY_REGION(begin_, kAllocationAlignment);
}

std::byte* Arena::take(size_t size) {
  const size_t slot = slot_size(size);
  auto& idle = idle_[std::countr_zero(slot)];
  std::byte* block = next_;
  if (idle.size() >= kRestingSlots || idle.size() * slot >= kRestingBytes) {
    block = idle.front();
    idle.pop_front();
  } else {
    if (slot > kCapacity - (next_ - begin_)) return nullptr;
    next_ += slot;
    if (next_ > mapped_end_) {
      std::byte* end = begin_ + (next_ - begin_ + kHugePage - 1) / kHugePage * kHugePage;
      protect(mapped_end_, end, accessible_);
      mapped_end_ = end;
    }
    ASAN_POISON_MEMORY_REGION(block, slot);
  }
  ASAN_UNPOISON_MEMORY_REGION(block, size);
  return block;
}

void Arena::give_back(std::byte* block, size_t size) {
  ASAN_POISON_MEMORY_REGION(block, size);
  idle_[std::countr_zero(slot_size(size))].push_back(block);
}

void Arena::use_small_pages() { madvise(begin_, kCapacity, MADV_NOHUGEPAGE); }

void Arena::zero(std::byte* block, size_t size) {
  const auto page = static_cast<size_t>(getpagesize());
  const size_t head = std::min(size, (0 - reinterpret_cast<uintptr_t>(block)) % page);
  const size_t whole = (size - head) / page * page;
  std::memset(block, 0, head);
  madvise(block + head, whole, MADV_DONTNEED);
  std::memset(block + head + whole, 0, size - head - whole);
}

bool Arena::contains(const void* address) const {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(begin_) < kCapacity;
}

void Arena::set_accessible(bool accessible) {
  if (accessible == accessible_) return;
  accessible_ = accessible;
  protect(begin_, mapped_end_, accessible);
}

}  // namespace emulator
