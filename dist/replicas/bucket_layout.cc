#include <algorithm>
#include <numeric>
#include <set>

#include <lockstep/core/autograd/sharding.h>
#include <lockstep/dist/replicas/bucket_layout.h>
#include <lockstep/kernels/calls/update.h>
#include <lockstep/kernels/math/element.h>

namespace lockstep::detail {
namespace {

using kernels::ceil_div;
using kernels::kChunk;
using kernels::round_up;

/// Fills in the offsets for `layout.per_rank`, and returns where the last tensor ends.
int64_t place(std::span<const int64_t> sizes, BucketLayout& layout) {
  layout.offsets.clear();
  int64_t end = 0;
  for (const int64_t size : sizes) {
    const bool straddles = end % layout.per_rank + size > layout.per_rank;
    if (straddles) end = round_up(end, size > kChunk ? kChunk : layout.per_rank);
    layout.offsets.push_back(end);
    end += round_up(size, kPieceAlignment);
  }
  return end;
}

}  // namespace

BucketLayout lay_out_bucket(std::span<const int64_t> sizes, int ranks) {
  int64_t total = 0;
  for (const int64_t size : sizes) total += round_up(size, kPieceAlignment);
  const int64_t largest = std::ranges::max(sizes);
  // If no tensor is cut, a share need not be whole chunks.
  const int64_t unit = ranks > 1 && largest > kChunk ? kChunk : kPieceAlignment;
  const int64_t least = std::max({ceil_div(total, ranks), std::min(largest, kChunk), int64_t{1}});
  for (BucketLayout layout{.offsets = {}, .per_rank = round_up(least, unit)};;) {
    const int64_t excess = place(sizes, layout) - ranks * layout.per_rank;
    if (excess <= 0) return layout;
    layout.per_rank += round_up(ceil_div(excess, ranks), unit);
  }
}

// The largest first, each to the rank that has least so far.
std::vector<int> choose_owners(std::span<const int64_t> sizes, int ranks) {
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return sizes[i]; });
  std::set<std::pair<int64_t, int>> loads;
  for (int rank = 0; rank < ranks; ++rank) loads.emplace(0, rank);
  std::vector<int> owners(sizes.size());
  for (const size_t i : order) {
    const auto [load, rank] = loads.extract(loads.begin()).value();
    owners[i] = rank;
    loads.emplace(load + sizes[i], rank);
  }
  return owners;
}

}  // namespace lockstep::detail
