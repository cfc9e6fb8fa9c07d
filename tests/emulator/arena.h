// The address range that holds all device memory.
#pragma once

#include <array>
#include <cstddef>
#include <deque>

namespace emulator {

/// What cudaMalloc promises. Blocks are no better aligned than this.
inline constexpr size_t kAllocationAlignment = 256;

/// One mapping, so that a block costs no system call and one mprotect covers every block.
class Arena {
 public:
  Arena();

  /// Returns a block with a gap on each side, or null when the address range is used up.
  std::byte* take(size_t size);
  void give_back(std::byte* block, size_t size);

  bool contains(const void* address) const;
  void set_accessible(bool accessible);
  void use_small_pages();
  /// Zeroes accessible memory without touching whole pages, which it returns to the system.
  static void zero(std::byte* block, size_t size);

 private:
  std::byte* begin_;
  std::byte* next_;
  std::byte* mapped_end_;
  bool accessible_ = true;
  /// Indexed by the logarithm of the slot's size, longest idle first.
  std::array<std::deque<std::byte*>, 64> idle_;
};

}  // namespace emulator
