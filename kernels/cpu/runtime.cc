#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include <pthread.h>
#include <sys/mman.h>

#include <lockstep/kernels/runtime/block_cache.h>
#include <lockstep/kernels/runtime/profiling.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels::cpu {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = 2 << 20;
// Below this, malloc is faster than our cache. Above it, malloc returns memory to the system, and every
// step would pay for its page faults again.
constexpr size_t kSmallestCached = 32 << 10;

void* acquire_segment(size_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, bytes >= kHugePage ? kHugePage : kCacheLine, bytes) != 0) return nullptr;
  if (bytes >= kHugePage) madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}

void raise_to(std::atomic<int64_t>& most, int64_t value) {
  for (int64_t seen = most; seen < value && !most.compare_exchange_weak(seen, value);) {
  }
}

class FinishedRead final : public PendingRead {
 public:
  FinishedRead(const char* data, size_t bytes) : bytes_(data, data + bytes) {}
  const void* wait() override { return bytes_.data(); }

 private:
  std::vector<char> bytes_;
};

class CpuRuntime final : public Runtime {
 public:
  /// Leaked, so that tensors with static lifetime can still be freed.
  static CpuRuntime& get() {
    static auto* instance = new CpuRuntime;
    return *instance;
  }

  CpuRuntime() {
    // Or a child of `fork` could inherit the lock from a loader's worker, which does not exist there to
    // release it.
    const auto unlock = [] { get().mutex_.unlock(); };
    pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
  }

  Allocation allocate(size_t bytes) override {
    if (bytes == 0) return {};
    const Allocation allocation = is_cached(bytes) ? allocate_cached(bytes) : allocate_small(bytes);
    if (allocation.data == nullptr) raise_out_of_memory(Device::cpu(), bytes, memory_stats());
    const int64_t live = live_bytes_ += static_cast<int64_t>(bytes);
    raise_to(peak_bytes_, live);
    return allocation;
  }

  void release(const Allocation& allocation) noexcept override {
    if (allocation.data == nullptr) return;
    live_bytes_ -= static_cast<int64_t>(allocation.bytes);
    if (!is_cached(allocation.bytes)) return std::free(allocation.block);
    const std::lock_guard lock(mutex_);
    cache_.release(static_cast<BlockCache::Block*>(allocation.block));
  }

  MemoryStats memory_stats() override {
    const std::lock_guard lock(mutex_);
    return {.live_bytes = live_bytes_, .peak_bytes = peak_bytes_, .cached_bytes = cache_.cached_bytes()};
  }

  void reset_peak() { raise_to(earlier_peak_bytes_, peak_bytes_.exchange(live_bytes_)); }

  void empty_cache() override {
    const std::lock_guard lock(mutex_);
    cache_.trim();
  }

  void zero(void* data, size_t bytes) override { std::fill_n(static_cast<char*>(data), bytes, 0); }

  void write(void* data, const void* source, size_t bytes) override {
    if (bytes != 0) std::memcpy(data, source, bytes);
  }

  void read(void* destination, const void* data, size_t bytes) override {
    if (fault()->pending != 0) std::exchange(*fault(), {}).raise();
    write(destination, data, bytes);
  }

  std::unique_ptr<PendingRead> start_read(const void* data, size_t bytes) override {
    return std::make_unique<FinishedRead>(static_cast<const char*>(data), bytes);
  }

  Fault* fault() override {
    thread_local Fault record;
    return &record;
  }

 private:
  static bool is_cached(size_t bytes) { return bytes >= kSmallestCached || !BlockCache::caching(); }

  /// Aligned by hand, because `aligned_alloc` bypasses malloc's fast per-thread lists.
  static Allocation allocate_small(size_t bytes) {
    auto* block = static_cast<char*>(std::malloc(bytes + kCacheLine));
    if (block == nullptr) return {};
    return {block + kCacheLine - reinterpret_cast<uintptr_t>(block) % kCacheLine, bytes, block};
  }

  Allocation allocate_cached(size_t bytes) {
    const std::lock_guard lock(mutex_);
    // The system overcommits rather than refuses, so nothing else would bound the cache when sizes
    // keep growing. A steady loop never caches much more than its own peak.
    if (cache_.cached_bytes() > 2 * std::max<int64_t>(peak_bytes_, earlier_peak_bytes_) + (64 << 20))
      cache_.trim();
    BlockCache::Block* block = cache_.allocate(bytes, 0);
    return block == nullptr ? Allocation{} : Allocation{block->data, bytes, block};
  }

  std::mutex mutex_;
  BlockCache cache_{acquire_segment, [](void* data, size_t /*bytes*/) { std::free(data); }};
  std::atomic<int64_t> live_bytes_ = 0;
  std::atomic<int64_t> peak_bytes_ = 0;
  std::atomic<int64_t> earlier_peak_bytes_ = 0;  ///< before the last reset, which must not shrink the cache
};

}  // namespace

Runtime& runtime() { return CpuRuntime::get(); }

void reset_peak_memory() { CpuRuntime::get().reset_peak(); }

}  // namespace lockstep::kernels::cpu
