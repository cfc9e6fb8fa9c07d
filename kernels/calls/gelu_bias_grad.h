#pragma once

#include <lockstep/kernels/math/formulas.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// dx = dy * gelu'(x) for contiguous, non-empty [rows, columns], and in the same pass the sums of its
/// columns.
struct GeluBiasGrad {
  DType dtype = DType::F32;
  int64_t rows = 0;
  int64_t columns = 0;
  bool is_tanh = false;  ///< the approximation
  const void* x = nullptr;
  const void* dy = nullptr;
  void* dx = nullptr;
  void* dbias = nullptr;  ///< in the compute type

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
