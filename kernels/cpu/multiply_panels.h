#pragma once

#include <lockstep/kernels/cpu/multiply.h>

namespace lockstep::kernels::cpu {

/// `multiply_add` with an alpha of 1, on the convolution's kernel, if that is faster than Eigen's. Otherwise
/// returns false.
bool try_multiply_panels(int64_t m, int64_t n, int64_t k, Factor<float> a, Factor<float> b, float* out,
                         int64_t out_row_stride);

}  // namespace lockstep::kernels::cpu
