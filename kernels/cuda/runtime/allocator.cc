#include <algorithm>
#include <utility>

#include <lockstep/kernels/cuda/runtime/allocator.h>
#include <lockstep/kernels/cuda/runtime/check.h>
#include <lockstep/kernels/cuda/runtime/per_device.h>
#include <lockstep/kernels/cuda/runtime/watch.h>

namespace lockstep::kernels::cuda {
namespace {

void* acquire(Device device, size_t bytes) {
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    await_watchers(device);  // the cache calls cudaFree next
    return nullptr;
  }
  check(status, "cudaMalloc");
  return data;
}

// It fails only when the context is broken or the process is ending, and runs in destructors. Queued work may
// still use the block: like PyTorch we rely on cudaFree to wait, though NVIDIA says only that it may.
void give_back(void* data, size_t /*bytes*/) { cudaFree(data); }

std::string describe_device_memory() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return detail::concat(" (the GPU has ", free >> 20, " of ", total >> 20, " MiB free)");
}

}  // namespace

Allocator::Allocator(Device device)
    : device_(device), cache_([device](size_t bytes) { return acquire(device, bytes); }, give_back) {}

Allocator::GraphPool::GraphPool(Device device, uintptr_t heir_id)
    : heir(heir_id),
      cache([device](size_t bytes) { return acquire(device, bytes); },
            [this](void* data, size_t bytes) { retired.emplace_back(data, bytes); }) {}

Allocation Allocator::allocate(size_t bytes, uintptr_t pool) {
  if (bytes == 0) return {};
  const std::lock_guard lock(mutex_);
  recycle_finished();
  const auto graph = graph_pools_.find(pool);
  BlockCache& cache = graph == graph_pools_.end() ? cache_ : graph->second.cache;
  Block* block = cache.allocate(bytes, pool);
  if (block == nullptr) {
    drain();
    block = cache.allocate(bytes, pool);
  }
  if (block == nullptr) raise_out_of_memory(device_, bytes, current_stats(), describe_device_memory());
  if (graph != graph_pools_.end()) ++graph->second.live_blocks;
  live_bytes_ += static_cast<int64_t>(block->bytes);
  peak_bytes_ = std::max(peak_bytes_, live_bytes_);
  return {.data = block->data, .bytes = bytes, .block = block};
}

void Allocator::release(const Allocation& allocation) noexcept {
  auto* block = static_cast<Block*>(allocation.block);
  if (block == nullptr) return;
  const std::lock_guard lock(mutex_);
  const auto users = other_streams_.extract(block);
  if (users.empty()) return recycle(block);
  try {
    deferred_.push_back({block, std::vector<Event>(users.mapped().begin(), users.mapped().end())});
  } catch (const Error&) {
    // The context is broken, and the next call will say so. Without an event the block is never safe.
    return;
  }
}

void Allocator::record_stream(const Allocation& allocation, const Stream& stream) {
  auto* block = static_cast<Block*>(allocation.block);
  if (block == nullptr || block->pool == stream.id()) return;
  const std::lock_guard lock(mutex_);
  std::vector<Stream>& users = other_streams_[block];
  if (std::ranges::find(users, stream.id(), &Stream::id) == users.end()) users.push_back(stream);
}

uintptr_t Allocator::open_pool(const Stream& heir) {
  const std::lock_guard lock(mutex_);
  return graph_pools_.try_emplace(++last_graph_pool_, device_, heir.id()).first->first;
}

void Allocator::close_pool(uintptr_t pool) noexcept {
  const std::lock_guard lock(mutex_);
  const auto graph = graph_pools_.find(pool);
  graph->second.open = false;
  dissolve(graph);
}

uintptr_t Allocator::pool_of(const Allocation& allocation) {
  return allocation.block == nullptr ? 0 : static_cast<const Block*>(allocation.block)->pool;
}

void Allocator::dissolve(GraphPools::iterator pool) {
  GraphPool& graph = pool->second;
  graph.cache.trim();
  for (const auto& [data, bytes] : std::exchange(graph.retired, {})) cache_.adopt(data, bytes, graph.heir);
  if (graph.live_blocks == 0) graph_pools_.erase(pool);
}

MemoryStats Allocator::stats() {
  const std::lock_guard lock(mutex_);
  recycle_finished();
  return current_stats();
}

void Allocator::reset_peak() {
  const std::lock_guard lock(mutex_);
  recycle_finished();
  peak_bytes_ = live_bytes_;
}

void Allocator::empty_cache() {
  activate(device_);
  const std::lock_guard lock(mutex_);
  drain();
}

void Allocator::recycle(Block* block) {
  live_bytes_ -= static_cast<int64_t>(block->bytes);
  const auto graph = graph_pools_.find(block->pool);
  if (graph == graph_pools_.end()) return cache_.release(block);
  graph->second.cache.release(block);
  --graph->second.live_blocks;
  if (!graph->second.open) dissolve(graph);
}

void Allocator::recycle_finished() {
  for (auto entry = deferred_.begin(); entry != deferred_.end();) {
    if (std::ranges::all_of(entry->last_uses, &Event::done)) {
      recycle(entry->block);
      entry = deferred_.erase(entry);
    } else {
      ++entry;
    }
  }
}

void Allocator::drain() {
  for (; !deferred_.empty(); deferred_.pop_front()) {
    for (const Event& event : deferred_.front().last_uses) event.synchronize();
    recycle(deferred_.front().block);
  }
  await_watchers(device_);
  cache_.trim();
}

MemoryStats Allocator::current_stats() const {
  int64_t cached = cache_.cached_bytes();
  for (const auto& [id, graph] : graph_pools_) {
    cached += graph.cache.cached_bytes();
    for (const auto& [data, bytes] : graph.retired) cached += static_cast<int64_t>(bytes);
  }
  return {.live_bytes = live_bytes_, .peak_bytes = peak_bytes_, .cached_bytes = cached};
}

void record_stream(const Allocation& allocation, const Stream& stream) {
  per_device<Allocator>(stream.device()).record_stream(allocation, stream);
}

}  // namespace lockstep::kernels::cuda
