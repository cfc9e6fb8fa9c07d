#pragma once

// Batch and group norm with channels last.

#include <lockstep/kernels/calls/normalize.h>

namespace lockstep::kernels::cpu {

void normalize_columns(const Normalize& call);
void normalize_columns_grad(const NormalizeGrad& call);

}  // namespace lockstep::kernels::cpu
