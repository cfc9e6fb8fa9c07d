#pragma once

// Transfers go through pinned memory, since a copy to or from pageable memory may drain the stream.

#include <deque>
#include <mutex>
#include <optional>

#include <lockstep/kernels/cuda/runtime/stream.h>
#include <lockstep/kernels/runtime/block_cache.h>

namespace lockstep::kernels::cuda {

/// A cache of pinned host memory.
class PinnedPool {
 public:
  /// `acquire` waits for the device rather than let unfinished copies hold more than this.
  static constexpr size_t kMaxBytesInFlight = size_t{256} << 20;

  PinnedPool();

  BlockCache::Block* acquire(size_t bytes);
  /// The block is reused after `last_use`, or at once if there is none.
  void release(BlockCache::Block* block, std::optional<Event> last_use);
  /// Unpins what is not in use.
  void trim();

 private:
  struct InFlight {
    BlockCache::Block* block;
    Event last_use;
  };

  void recycle_oldest();

  std::mutex mutex_;
  BlockCache cache_;
  std::deque<InFlight> in_flight_;
  size_t bytes_in_flight_ = 0;
};

/// Pinned memory for one copy. It may be destroyed while that copy is still on its way.
class Staging final : public PendingRead {
 public:
  Staging(PinnedPool& pool, size_t bytes);
  ~Staging() override;
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  void upload(const Stream& stream, void* data, const void* host_source);
  void download(const Stream& stream, const void* data);
  const void* wait() override;
  /// Valid once the stream is known to have passed the download.
  const void* data() const { return block_->data; }

 private:
  PinnedPool& pool_;
  size_t bytes_;
  BlockCache::Block* block_;
  std::optional<Event> copied_;
};

}  // namespace lockstep::kernels::cuda
