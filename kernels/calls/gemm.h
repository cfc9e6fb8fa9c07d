#pragma once

#include <lockstep/kernels/dtype.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// A batch of row-major matrices. With `transposed`, what is stored is the transpose of what is meant.
struct Matrix {
  const void* data = nullptr;
  int64_t row_stride = 0;  ///< of the stored matrix; at least its number of columns
  bool transposed = false;
  int64_t batch_stride = 0;
};

/// out[batch, m, n] = alpha * a[batch, m, k] * b[batch, k, n] + bias[n], summed in fp32 or wider. No size is
/// zero.
struct Gemm {
  DType dtype = DType::F32;
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Matrix a = {};
  Matrix b = {};
  const void* bias = nullptr;  ///< optional
  void* out = nullptr;
  int64_t out_row_stride = n;
  int64_t out_batch_stride = m * out_row_stride;
  bool accumulate = false;  ///< adds to `out`
  double alpha = 1;
  /// Optional factors in device memory, only on a GPU and for one contiguous `wide_out`: the product is also
  /// multiplied by `weight` and divided by `scale`. A weight of 0 discards it, even if it is NaN.
  const double* weight = nullptr;
  const float* scale = nullptr;
  bool wide_out = false;  ///< `out` is in the compute type; not with a bias
  /// Optional, and only if `gives_row_sums`: receives the sum of each of the m rows of `a`, in the type of
  /// `out`. It takes a transposed, contiguous `a`, a batch of 1 and no bias.
  void* row_sums = nullptr;
  bool tf32 = false;  ///< a GPU may round f32 inputs to TF32

  /// cuBLASLt sums them on the way, for nothing.
  static bool gives_row_sums(Device device) { return device.is_cuda(); }

  bool has_device_factors() const { return weight != nullptr || scale != nullptr; }
  DType out_dtype() const { return wide_out && dtype != DType::F64 ? DType::F32 : dtype; }

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
