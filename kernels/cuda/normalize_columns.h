#pragma once

// Batch and group norm with channels last.

#include <lockstep/kernels/calls/normalize.h>

namespace lockstep::kernels::cuda {

void normalize_columns(const Normalize& call, const Stream& stream);
void normalize_columns_grad(const NormalizeGrad& call, const Stream& stream);

}  // namespace lockstep::kernels::cuda
