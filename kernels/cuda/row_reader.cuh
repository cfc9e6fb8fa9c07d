#pragma once

#include <lockstep/kernels/cuda/pack.cuh>

namespace lockstep::kernels::cuda {

/// Reads packs of a row that starts anywhere in an aligned array, as those of an odd vocabulary do. Such a
/// pack is cut from two aligned ones. A neighbouring thread wants the second too, so memory is read once.
template <class T, int N>
struct RowReader {
  using C = Compute<T>;
  const void* data;
  int64_t start;
  int64_t size;

  /// The elements from `first`, a multiple of N, on. Those past the row's end, or all if `data` is null, are
  /// `fallback`.
  LOCKSTEP_KERNEL_CODE Pack<C, N> at(int64_t first, C fallback) const {
    const int shift = static_cast<int>(start) & (N - 1);
    if (data == nullptr || (shift == 0 && first + N <= size))
      return load_pack_or<T, N>(data, start + first, fallback);
    Pack<C, N> x;
    if (first == 0 || first + 2 * N > size) {  // an aligned pack could reach out of the array
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k)
        x[k] = first + k < size ? load_pack<T, 1>(data, start + first + k)[0] : fallback;
      return x;
    }
    x = load_pack<T, N>(data, start + first - shift);
    Pack<C, N> next = load_pack<T, N>(data, start + first - shift + N);
    // One bit of the shift at a time, since a variable index would put the packs in local memory.
    LOCKSTEP_UNROLL
    for (int step = 1; step < N; step *= 2) {
      if ((shift & step) == 0) continue;
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) x[k] = k + step < N ? x[(k + step) % N] : next[(k + step) % N];
      LOCKSTEP_UNROLL
      for (int k = 0; k + step < N; ++k) next[k] = next[k + step];
    }
    return x;
  }
};

}  // namespace lockstep::kernels::cuda
