#include <algorithm>
#include <cstring>
#include <utility>

#include <lockstep/kernels/cuda/runtime/check.h>
#include <lockstep/kernels/cuda/runtime/staging.h>

namespace lockstep::kernels::cuda {
namespace {

void* pin(size_t bytes) {
  void* data = nullptr;
  const cudaError_t status = cudaHostAlloc(&data, bytes, cudaHostAllocDefault);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  check(status, "cudaHostAlloc");
  return data;
}

void unpin(void* data, size_t /*bytes*/) { cudaFreeHost(data); }

}  // namespace

PinnedPool::PinnedPool() : cache_(pin, unpin) {}

BlockCache::Block* PinnedPool::acquire(size_t bytes) {
  const std::lock_guard lock(mutex_);
  while (!in_flight_.empty()) {
    const Event& oldest = in_flight_.front().last_use;
    if (!oldest.done()) {
      if (bytes_in_flight_ + bytes <= kMaxBytesInFlight) break;
      oldest.synchronize();
    }
    recycle_oldest();
  }
  BlockCache::Block* block = cache_.allocate(std::max<size_t>(bytes, 1), 0);
  if (block != nullptr) return block;
  throw OutOfMemoryError(detail::concat("out of memory on the host: cannot pin ", bytes,
                                        " bytes for a transfer; free some host memory"));
}

void PinnedPool::release(BlockCache::Block* block, std::optional<Event> last_use) {
  const std::lock_guard lock(mutex_);
  if (!last_use) return cache_.release(block);
  bytes_in_flight_ += block->bytes;
  in_flight_.push_back({block, std::move(*last_use)});
}

void PinnedPool::trim() {
  const std::lock_guard lock(mutex_);
  while (!in_flight_.empty() && in_flight_.front().last_use.done()) recycle_oldest();
  cache_.trim();
}

void PinnedPool::recycle_oldest() {
  bytes_in_flight_ -= in_flight_.front().block->bytes;
  cache_.release(in_flight_.front().block);
  in_flight_.pop_front();
}

Staging::Staging(PinnedPool& pool, size_t bytes) : pool_(pool), bytes_(bytes), block_(pool.acquire(bytes)) {}

Staging::~Staging() { pool_.release(block_, std::move(copied_)); }

void Staging::upload(const Stream& stream, void* data, const void* host_source) {
  std::memcpy(block_->data, host_source, bytes_);
  check(cudaMemcpyAsync(data, block_->data, bytes_, cudaMemcpyHostToDevice, stream.handle()),
        "cudaMemcpyAsync");
  copied_.emplace(stream);
}

void Staging::download(const Stream& stream, const void* data) {
  if (bytes_ > 0) {
    check(cudaMemcpyAsync(block_->data, data, bytes_, cudaMemcpyDeviceToHost, stream.handle()),
          "cudaMemcpyAsync");
  }
  copied_.emplace(stream);
}

const void* Staging::wait() {
  if (copied_) copied_->synchronize();
  copied_.reset();
  return data();
}

}  // namespace lockstep::kernels::cuda
