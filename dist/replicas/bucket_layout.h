#pragma once

// Where the gradients lie in a bucket, and which rank owns each element if the optimizer is sharded.
//
// A reduce-scatter gives every rank an equal share of the bucket. To get the bits of an unsharded step, a
// share may end inside a tensor only where one of the update's chunks does (kernels/calls/update.h). So a
// tensor that would straddle two shares is moved up to a chunk's start. That pads at most one tensor for each
// rank, however many small ones there are.
//
// Example: with chunks of 16,384 and 2 ranks, tensors of 1,000 and 50,000 elements get shares of 49,152. The
// first starts at 0 and the second at 16,384, so rank 0 owns two of its chunks, and rank 1 the rest.

#include <cstdint>
#include <span>
#include <vector>

namespace lockstep::detail {

struct BucketLayout {
  std::vector<int64_t> offsets;  ///< of each tensor, in elements
  int64_t per_rank = 0;          ///< the bucket has as many elements for each rank
};

/// For tensors of these sizes. An unsharded bucket is that of one rank.
BucketLayout lay_out_bucket(std::span<const int64_t> sizes, int ranks);

/// For tensors that may not be cut: each one's owner, so that all ranks own about as many elements.
std::vector<int> choose_owners(std::span<const int64_t> sizes, int ranks);

}  // namespace lockstep::detail
