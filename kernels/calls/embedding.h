#pragma once

#include <bit>

#include <lockstep/kernels/calls/indexing.h>
#include <lockstep/kernels/math/weight.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// out[r] is alpha times the sum of each dy[i] with indices[i] == r, for contiguous, non-empty dy[count,
/// width]. Both backends add in the order that `SortedLookups` describes, and so give the same bits.
struct EmbeddingGrad {
  static constexpr int64_t kNoPadding = INT64_MIN;

  DType dtype = DType::F32;
  int64_t count = 0;
  int64_t width = 0;
  IndexedDim rows = {};
  int64_t padding = kNoPadding;  ///< an index that is left out
  const int64_t* indices = nullptr;
  const void* dy = nullptr;
  void* out = nullptr;      ///< in the compute type
  bool accumulate = false;  ///< adds to `out`
  double alpha = 1;
  const double* weight = nullptr;  ///< optional: in device memory, and in place of `alpha`

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

/// The lookups in order of row and then position, so that each row's are one run, which has one owner. A
/// chunk that lies wholly within a run is summed beforehand. Chunks are about sqrt(count) long, so no sum has
/// more than a few times that many terms, even if every index is the same.
struct SortedLookups {
  const int64_t* keys = nullptr;
  int64_t count;
  int64_t no_row;
  int position_bits;
  int chunk_bits;

  explicit SortedLookups(const EmbeddingGrad& call)
      : count(call.count),
        no_row(call.rows.size),
        position_bits(static_cast<int>(std::bit_width(static_cast<uint64_t>(count)))),
        chunk_bits(position_bits < 8 ? 4 : position_bits / 2) {}

  /// What lookup i is sorted by. No two keys are equal.
  LOCKSTEP_KERNEL_CODE int64_t key(const EmbeddingGrad& call, int64_t i) const {
    const int64_t index = call.indices[i];
    return (index != call.padding && call.rows.admits(index) ? index : no_row) << position_bits | i;
  }

  LOCKSTEP_HD int64_t chunk() const { return int64_t{1} << chunk_bits; }
  LOCKSTEP_HD int64_t chunks() const { return count >> chunk_bits; }
  LOCKSTEP_HD int64_t row(int64_t i) const { return keys[i] >> position_bits; }
  LOCKSTEP_HD int64_t position(int64_t i) const { return keys[i] & ((int64_t{1} << position_bits) - 1); }
  LOCKSTEP_HD bool starts_run(int64_t i) const {
    return row(i) != no_row && (i == 0 || row(i - 1) != row(i));
  }
  LOCKSTEP_HD bool starts_whole_chunk(int64_t i) const {
    return (i & (chunk() - 1)) == 0 && i + chunk() <= count && row(i) != no_row &&
           row(i) == row(i + chunk() - 1);
  }

  /// Visits the terms of the run that starts at `first`: `single(position)` or `whole(number of a chunk)`.
  template <class Single, class Whole>
  LOCKSTEP_KERNEL_CODE void for_each_term(int64_t first, const Single& single, const Whole& whole) const {
    const int64_t own = row(first);
    for (int64_t i = first; i < count && row(i) == own;) {
      if (starts_whole_chunk(i)) {
        whole(i >> chunk_bits);
        i += chunk();
      } else {
        single(position(i++));
      }
    }
  }
};

}  // namespace lockstep::kernels
