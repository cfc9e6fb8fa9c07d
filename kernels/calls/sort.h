#pragma once

#include <bit>

#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// The positions of the first `kept` elements of each line in a stable order, for contiguous x[lines,
/// length]. No size is 0.
struct Sort {
  DType dtype = DType::F32;
  int64_t lines = 0;
  int64_t length = 0;
  int64_t kept = 0;
  bool descending = false;
  const void* x = nullptr;
  int64_t* indices = nullptr;  ///< [lines, kept]

  /// No two of a line's are equal.
  struct Key {
    int64_t rank;
    int64_t position;

    LOCKSTEP_HD bool operator<(const Key& other) const {
      return rank < other.rank || (rank == other.rank && position < other.position);
    }
  };

  LOCKSTEP_HD Key key(int64_t line, int64_t position) const {
    int64_t rank = 0;
    if (is_floating_point(dtype)) {
      // A magnitude's bits grow with it, and the two zeros come out equal.
      const auto value = load<double>(x, dtype, line * length + position);
      const auto magnitude = std::bit_cast<int64_t>(std::fabs(value));
      rank = std::isnan(value) ? INT64_MAX : value < 0 ? -magnitude : magnitude;
    } else {
      rank = load<int64_t>(x, dtype, line * length + position);
    }
    return {descending ? ~rank : rank, position};
  }

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
