#pragma once

// Sums down the columns of a matrix, as a bias's gradient is, with a pack of columns for each thread.

#include <lockstep/kernels/cuda/pack.cuh>
#include <lockstep/kernels/cuda/reduce_lines.cuh>

namespace lockstep::kernels::cuda {

/// A sink for `reduce_lines`, whose lines are packs of N columns.
template <class C, int N>
struct ColumnSums {
  using State = Pack<C, N>;
  void* out;
  DType dtype;
  double divisor = 1;

  LOCKSTEP_KERNEL_CODE State none() const { return {}; }
  LOCKSTEP_KERNEL_CODE State merge(State a, State b) const {
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) a[k] += b[k];
    return a;
  }
  LOCKSTEP_KERNEL_CODE void write(int64_t line, State sums) const {
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) store(out, dtype, line * N + k, sums[k] / divisor);
  }
};

}  // namespace lockstep::kernels::cuda
