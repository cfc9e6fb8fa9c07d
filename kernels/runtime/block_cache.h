#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <set>

namespace lockstep::kernels {

/// The caching allocator's bookkeeping, for both backends: large segments from the system are cut into
/// blocks by best fit, and free neighbours are joined again. Not thread-safe.
class BlockCache {
 public:
  struct Block {
    char* data = nullptr;
    size_t bytes = 0;
    uintptr_t pool = 0;  ///< a block is reused only within its pool, such as a stream
    bool small = false;
    bool free = false;
    Block* previous = nullptr;  ///< neighbours in the segment
    Block* next = nullptr;
  };

  /// `acquire` returns null when the system has no more.
  BlockCache(std::function<void*(size_t)> acquire, std::function<void(void*, size_t)> give_back);

  /// Null when memory has run out, even after giving back all that could be.
  Block* allocate(size_t bytes, uintptr_t pool);
  void release(Block* block);
  /// Takes over a free segment that another cache has given back.
  void adopt(void* data, size_t bytes, uintptr_t pool);
  /// Gives back every segment that is wholly free.
  void trim();

  int64_t cached_bytes() const { return cached_bytes_; }

  /// False under `LOCKSTEP_NO_MEMORY_CACHE=1`, which makes each block a segment of its exact size, so
  /// that memory checkers see every overrun and every use after free.
  static bool caching();

 private:
  struct BestFit {
    bool operator()(const Block* a, const Block* b) const;
  };

  Block* new_segment(const Block& request);
  void add_free(Block* block);
  void remove_free(Block* block);
  static void absorb_next(Block* block);

  std::function<void*(size_t)> acquire_;
  std::function<void(void*, size_t)> give_back_;
  std::set<Block*, BestFit> free_;
  int64_t cached_bytes_ = 0;
};

}  // namespace lockstep::kernels
