#include <tuple>
#include <utility>

#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/block_cache.h>
#include <lockstep/kernels/runtime/environment.h>

namespace lockstep::kernels {
namespace {

constexpr size_t kGranule = 256;  // the alignment that cuBLASLt prefers
constexpr size_t kPage = 2 << 20;
// Small blocks get their own segments, so that a long-lived scalar cannot pin a large one.
constexpr size_t kLargestSmall = 1 << 20;
constexpr size_t kSharedSegment = 20 << 20;

}  // namespace

bool BlockCache::BestFit::operator()(const Block* a, const Block* b) const {
  const auto key = [](const Block* block) {
    return std::tuple(block->pool, block->small, block->bytes, reinterpret_cast<uintptr_t>(block->data));
  };
  return key(a) < key(b);
}

BlockCache::BlockCache(std::function<void*(size_t)> acquire, std::function<void(void*, size_t)> give_back)
    : acquire_(std::move(acquire)), give_back_(std::move(give_back)) {}

bool BlockCache::caching() {
  static const bool enabled = !detail::is_switched_on("LOCKSTEP_NO_MEMORY_CACHE");
  return enabled;
}

BlockCache::Block* BlockCache::allocate(size_t bytes, uintptr_t pool) {
  Block request{
      .bytes = caching() ? round_up(bytes, kGranule) : bytes, .pool = pool, .small = bytes <= kLargestSmall};
  Block* block = nullptr;
  const auto fit = free_.lower_bound(&request);
  if (fit != free_.end() && (*fit)->pool == pool && (*fit)->small == request.small) {
    block = *fit;
    remove_free(block);
  } else {
    block = new_segment(request);
    if (block == nullptr) return nullptr;
  }
  if (block->bytes - request.bytes > (request.small ? 0 : kLargestSmall)) {
    auto* rest = new Block(*block);
    rest->data += request.bytes;
    rest->bytes -= request.bytes;
    rest->previous = block;
    if (rest->next != nullptr) rest->next->previous = rest;
    block->next = rest;
    block->bytes = request.bytes;
    add_free(rest);
  }
  return block;
}

BlockCache::Block* BlockCache::new_segment(const Block& request) {
  const size_t least = caching() ? round_up(request.bytes, kPage) : request.bytes;
  size_t bytes = caching() && !request.small && least < kSharedSegment / 2 ? kSharedSegment : least;
  void* data = acquire_(bytes);
  if (data == nullptr) {
    trim();
    bytes = least;
    data = acquire_(bytes);
    if (data == nullptr) return nullptr;
  }
  return new Block{
      .data = static_cast<char*>(data), .bytes = bytes, .pool = request.pool, .small = request.small};
}

void BlockCache::release(Block* block) {
  if (block->next != nullptr && block->next->free) {
    remove_free(block->next);
    absorb_next(block);
  }
  if (block->previous != nullptr && block->previous->free) {
    block = block->previous;
    remove_free(block);
    absorb_next(block);
  }
  add_free(block);
  if (!caching()) trim();
}

void BlockCache::adopt(void* data, size_t bytes, uintptr_t pool) {
  release(new Block{.data = static_cast<char*>(data), .bytes = bytes, .pool = pool, .small = bytes <= kPage});
}

void BlockCache::trim() {
  for (auto position = free_.begin(); position != free_.end();) {
    Block* block = *position++;
    if (block->previous != nullptr || block->next != nullptr) continue;
    remove_free(block);
    give_back_(block->data, block->bytes);
    delete block;
  }
}

void BlockCache::add_free(Block* block) {
  block->free = true;
  free_.insert(block);
  cached_bytes_ += static_cast<int64_t>(block->bytes);
}

void BlockCache::remove_free(Block* block) {
  block->free = false;
  free_.erase(block);
  cached_bytes_ -= static_cast<int64_t>(block->bytes);
}

void BlockCache::absorb_next(Block* block) {
  const Block* next = block->next;
  block->bytes += next->bytes;
  block->next = next->next;
  if (block->next != nullptr) block->next->previous = block;
  delete next;
}

}  // namespace lockstep::kernels
