#pragma once

// Which cards this build can run on. An architecture is a compute capability times ten: 90 is sm_90.

#include <string>

namespace lockstep::kernels::cuda {

/// CUDA 13 compiles for nothing older. cmake/Cuda.cmake has the same limit.
constexpr int kOldestArchitecture = 75;

int architecture_of(int device_index);

/// For a card on which our kernels cannot run: its architecture, the built ones, and what to do.
std::string explain_missing_code(int device_index);

}  // namespace lockstep::kernels::cuda
