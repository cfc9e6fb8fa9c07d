#include <cstdlib>

#include <gtest/gtest.h>

#include <lockstep/kernels/runtime/block_cache.h>

namespace lockstep::kernels {
namespace {

constexpr size_t kMiB = 1 << 20;

// A cache over a system that has 64 MiB. Tests release what they allocate.
class BlockCacheTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!BlockCache::caching()) GTEST_SKIP() << "the memory cache is switched off";
  }

  void TearDown() override {
    cache_.trim();
    EXPECT_EQ(held_, 0U);
    EXPECT_EQ(cache_.cached_bytes(), 0);
  }

  size_t held_ = 0;
  int requests_ = 0;
  BlockCache cache_{[this](size_t bytes) -> void* {
                      ++requests_;
                      if (held_ + bytes > 64 * kMiB) return nullptr;
                      held_ += bytes;
                      return std::malloc(bytes);
                    },
                    [this](void* data, size_t bytes) {
                      held_ -= bytes;
                      std::free(data);
                    }};
};

TEST_F(BlockCacheTest, SmallBlocksShareASegmentInStepsOf256Bytes) {
  auto* first = cache_.allocate(1, 0);
  auto* second = cache_.allocate(257, 0);
  EXPECT_EQ(second->data, first->data + 256);
  EXPECT_EQ(second->bytes, 512U);
  EXPECT_EQ(requests_, 1);
  EXPECT_EQ(cache_.cached_bytes(), static_cast<int64_t>(held_) - 768);
  for (auto* block : {first, second}) cache_.release(block);
}

TEST_F(BlockCacheTest, TheSmallestGapThatFitsIsChosen) {
  auto* wide = cache_.allocate(4096, 0);
  auto* wall = cache_.allocate(256, 0);
  auto* narrow = cache_.allocate(1024, 0);
  auto* last = cache_.allocate(256, 0);
  const char* narrow_gap = narrow->data;
  for (auto* block : {wide, narrow}) cache_.release(block);
  auto* chosen = cache_.allocate(1000, 0);
  EXPECT_EQ(chosen->data, narrow_gap);
  for (auto* block : {wall, last, chosen}) cache_.release(block);
}

TEST_F(BlockCacheTest, FreeNeighboursAreJoinedOnBothSides) {
  auto* left = cache_.allocate(4 * kMiB, 0);
  auto* middle = cache_.allocate(4 * kMiB, 0);
  auto* right = cache_.allocate(4 * kMiB, 0);
  const char* start = left->data;
  for (auto* block : {left, right, middle}) cache_.release(block);
  auto* whole = cache_.allocate(20 * kMiB, 0);
  EXPECT_EQ(whole->data, start);
  EXPECT_EQ(requests_, 1);
  cache_.release(whole);
}

TEST_F(BlockCacheTest, PoolsDoNotShareBlocks) {
  cache_.release(cache_.allocate(100, 1));
  cache_.release(cache_.allocate(100, 0));
  cache_.release(cache_.allocate(100, 1));
  EXPECT_EQ(requests_, 2);
}

TEST_F(BlockCacheTest, ASmallBlockCannotPinALargeSegment) {
  cache_.release(cache_.allocate(30 * kMiB, 0));
  auto* small = cache_.allocate(4, 0);
  cache_.trim();
  EXPECT_EQ(held_, 2 * kMiB);
  cache_.release(small);
}

TEST_F(BlockCacheTest, FreeSegmentsAreGivenBackBeforeItGivesUp) {
  cache_.release(cache_.allocate(40 * kMiB, 0));
  auto* larger = cache_.allocate(50 * kMiB, 0);
  ASSERT_NE(larger, nullptr);
  EXPECT_EQ(held_, 50 * kMiB);
  EXPECT_EQ(cache_.allocate(16 * kMiB, 0), nullptr);
  // A shared segment of 20 MiB does not fit either, but one of the exact size does.
  auto* exact = cache_.allocate(4 * kMiB, 0);
  ASSERT_NE(exact, nullptr);
  EXPECT_EQ(held_, 54 * kMiB);
  for (auto* block : {larger, exact}) cache_.release(block);
}

}  // namespace
}  // namespace lockstep::kernels
