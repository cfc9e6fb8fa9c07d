#pragma once

#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// A sparse matrix times the middle dimension: from contiguous in[outer, from, inner] to out[outer, to,
/// inner]. Nothing is empty. The two floating-point dtypes have one compute type.
struct Resample {
  /// Row r has the terms from `starts[r]` up to `starts[r + 1]`, each a position and a weight.
  const int64_t* starts = nullptr;
  const int64_t* positions = nullptr;
  const double* weights = nullptr;
  int64_t outer = 0;
  int64_t from = 0;
  int64_t to = 0;
  int64_t inner = 0;
  const void* in = nullptr;
  DType in_dtype = DType::F32;
  void* out = nullptr;
  DType out_dtype = DType::F32;

  /// One element, as a GPU computes it.
  LOCKSTEP_KERNEL_CODE void operator()(int64_t i) const {
    in_dtype == DType::F64 ? sum<double>(i) : sum<float>(i);
  }

  template <class T>
  LOCKSTEP_KERNEL_CODE void sum(int64_t i) const {
    const int64_t row = i / inner % to;
    const int64_t first = i / inner / to * from * inner + i % inner;
    T total = 0;
    for (int64_t term = starts[row]; term < starts[row + 1]; ++term)
      total += static_cast<T>(weights[term]) * load<T>(in, in_dtype, first + positions[term] * inner);
    store(out, out_dtype, i, total);
  }

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
