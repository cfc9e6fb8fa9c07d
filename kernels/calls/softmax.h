#pragma once

#include <lockstep/kernels/dtype.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// Softmax or log-softmax of each row of a contiguous, non-empty matrix.
struct Softmax {
  DType dtype = DType::F32;
  bool log = false;
  int64_t rows = 0;
  int64_t columns = 0;
  const void* x = nullptr;
  void* y = nullptr;

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

/// The gradient of `forward`, from its output.
struct SoftmaxGrad {
  Softmax forward = {};
  const void* dy = nullptr;
  void* dx = nullptr;

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
