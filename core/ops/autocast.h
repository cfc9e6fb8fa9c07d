#pragma once

// Autocast's two policies. Each op names the one that it follows.

#include <lockstep/core/tensor.h>
#include <lockstep/core/tensor/modes.h>

namespace lockstep::detail {

/// For GEMM and convolution: `x` in the autocast dtype. A parameter's 16-bit copy is reused while current.
Tensor autocast_narrow(const Tensor& x);

/// The dtype that it gives.
inline DType autocast_narrowed(DType dtype) {
  const bool narrows = thread_modes.autocast != DType::F32 && is_floating_point(dtype) && dtype != DType::F64;
  return narrows ? thread_modes.autocast : dtype;
}

/// For ops that need range: the dtype of their result, given that of their input.
inline DType autocast_wide(DType dtype) {
  return thread_modes.autocast != DType::F32 && (dtype == DType::F16 || dtype == DType::BF16) ? DType::F32
                                                                                              : dtype;
}

}  // namespace lockstep::detail
