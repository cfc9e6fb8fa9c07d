#pragma once

#include <lockstep/kernels/calls/convolution.h>

namespace lockstep::kernels::cpu {

/// For a geometry that `is_depthwise`. As a matrix product it would use one lane of each vector.
void convolve_depthwise(const Convolution& call);

}  // namespace lockstep::kernels::cpu
