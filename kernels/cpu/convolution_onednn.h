#pragma once

#include <lockstep/kernels/calls/convolution.h>

namespace lockstep::kernels::cpu {

/// Computes `call` if oneDNN is there and should have it. Otherwise returns false, with nothing written.
bool try_convolve_with_onednn(const Convolution& call);

}  // namespace lockstep::kernels::cpu
