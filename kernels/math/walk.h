#pragma once

#include <array>

#include <lockstep/kernels/math/host_device.h>
#include <lockstep/kernels/shape.h>

namespace lockstep::kernels {

inline Shape contiguous_strides(const Shape& shape) {
  Shape strides = shape;
  int64_t stride = 1;
  for (int d = shape.size() - 1; d >= 0; --d) {
    strides[d] = stride;
    stride *= shape[d] > 0 ? shape[d] : 1;
  }
  return strides;
}

/// A joint traversal of N strided arrays of one shape. Dimensions are innermost first, and neighbours
/// that every array steps through evenly are merged, so contiguous arrays have rank 1.
template <int N>
struct Walk {
  int rank = 0;
  int64_t numel = 0;
  int64_t sizes[Shape::kMaxRank] = {};
  int64_t strides[N][Shape::kMaxRank] = {};

  Walk() = default;

  /// A null entry stands for an array that does not move.
  Walk(const Shape& shape, const std::array<const Shape*, N>& arrays) : numel(shape.numel()) {
    for (int d = shape.size() - 1; d >= 0; --d) {
      if (shape[d] == 1) continue;
      bool merges = rank > 0;
      for (int a = 0; a < N; ++a) {
        strides[a][rank] = arrays[a] ? (*arrays[a])[d] : 0;
        merges = merges && strides[a][rank] == strides[a][rank - 1] * sizes[rank - 1];
      }
      if (merges) {
        sizes[rank - 1] *= shape[d];
      } else {
        sizes[rank++] = shape[d];
      }
    }
    if (rank == 0) {
      sizes[rank++] = 1;
      for (auto& array : strides) array[0] = 1;
    }
  }

  /// The bitwise or of all strides that are used, whose low bits show how the offsets are aligned.
  int64_t stride_bits() const {
    int64_t bits = 0;
    for (int d = 0; d < rank; ++d) {
      for (const auto& array : strides) bits |= sizes[d] > 1 ? array[d] : 0;
    }
    return bits;
  }

  /// Where each array holds the `index`-th element.
  LOCKSTEP_HD void locate(int64_t index, int64_t (&offsets)[N]) const {
    LOCKSTEP_UNROLL
    for (int a = 0; a < N; ++a) offsets[a] = 0;
    // A fixed trip count keeps the tables in constant memory on a GPU.
    LOCKSTEP_UNROLL
    for (int d = 0; d < Shape::kMaxRank; ++d) {
      const bool outermost = d == rank - 1;
      const int64_t rest = outermost ? 0 : index / sizes[d];
      LOCKSTEP_UNROLL
      for (int a = 0; a < N; ++a) offsets[a] += (index - rest * sizes[d]) * strides[a][d];
      if (outermost) break;
      index = rest;
    }
  }
};

}  // namespace lockstep::kernels
