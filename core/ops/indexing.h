#pragma once

#include <lockstep/core/tensor.h>

namespace lockstep::detail {

/// `Tensor::gather`, with errors under the name `op`, which must be a string literal.
Tensor gather(const char* op, const Tensor& x, int dim, const Tensor& index);

/// Follows a kernel that checks indices. The CPU can raise a bad one at once; a GPU is not waited for.
inline void raise_known_fault(Device device) {
  if (device.is_cpu()) synchronize(device);
}

}  // namespace lockstep::detail
