#pragma once

// A merge sort without barriers. Each launch merges every `kMergeWays` sorted stretches. A key's new place is
// the number of smaller ones, which its thread finds by binary searches in cache. Three launches sort 4,096
// keys, and five a million.

#include <lockstep/kernels/cuda/launch.cuh>

namespace lockstep::kernels::cuda {

constexpr int64_t kMergeWays = 16;

/// Where key `i` of `count` goes, when the stretches have `length` keys. No two keys may be equal.
template <class KeyAt>
LOCKSTEP_KERNEL_CODE int64_t merged_place(int64_t i, int64_t count, int64_t length, const KeyAt& key) {
  const auto own = key(i);
  const int64_t first = i & -(length * kMergeWays);
  int64_t place = first;
  for (int64_t start = first; start < first + length * kMergeWays && start < count; start += length) {
    int64_t smaller = 0;
    for (int64_t step = length; step > 0; step /= 2) {
      const int64_t more = smaller + step;
      if (more <= length && start + more <= count && key(start + more - 1) < own) smaller = more;
    }
    place += smaller;
  }
  return place;
}

}  // namespace lockstep::kernels::cuda
