#pragma once

#include <list>
#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

#include <lockstep/kernels/cuda/runtime/stream.h>
#include <lockstep/kernels/runtime/block_cache.h>

namespace lockstep::kernels::cuda {

/// One device's memory, cached because `cudaMalloc` and `cudaFree` stall the device. A freed block can be
/// reused at once, but only on the stream that it was allocated on, whose order makes that safe.
class Allocator {
 public:
  explicit Allocator(Device device);

  /// `pool` is a stream's id, or from `open_pool`. The device must be current.
  Allocation allocate(size_t bytes, uintptr_t pool);
  void release(const Allocation& allocation) noexcept;
  /// Notes that another stream uses `allocation`. Once released, it is not reused until the work queued
  /// on that stream by then is done.
  void record_stream(const Allocation& allocation, const Stream& stream);

  /// A pool for a graph, which keeps all its memory until it is closed, since the graph holds the addresses.
  uintptr_t open_pool(const Stream& heir);
  /// Passes the pool's memory to the heir's, each segment as soon as all its blocks are released.
  void close_pool(uintptr_t pool) noexcept;
  static uintptr_t pool_of(const Allocation& allocation);

  MemoryStats stats();
  void reset_peak();
  void empty_cache();

 private:
  using Block = BlockCache::Block;

  struct Deferred {
    Block* block;
    std::vector<Event> last_uses;
  };

  struct GraphPool {
    GraphPool(Device device, uintptr_t heir_id);

    uintptr_t heir;
    BlockCache cache;
    std::vector<std::pair<void*, size_t>> retired;  ///< segments that the cache has let go of
    int64_t live_blocks = 0;
    bool open = true;
  };
  using GraphPools = std::map<uintptr_t, GraphPool>;

  void dissolve(GraphPools::iterator pool);
  void recycle(Block* block);
  void recycle_finished();
  void drain();
  MemoryStats current_stats() const;

  Device device_;
  std::mutex mutex_;
  BlockCache cache_;
  GraphPools graph_pools_;
  uintptr_t last_graph_pool_ = UINTPTR_MAX / 2;  ///< above every stream's id
  std::unordered_map<Block*, std::vector<Stream>> other_streams_;
  std::list<Deferred> deferred_;
  int64_t live_bytes_ = 0;
  int64_t peak_bytes_ = 0;
};

/// `Allocator::record_stream`, for memory on the stream's device.
void record_stream(const Allocation& allocation, const Stream& stream);

}  // namespace lockstep::kernels::cuda
