#pragma once

// Turns the CUDA runtime's error codes into errors that say what to do.

#include <cuda_runtime_api.h>

#include <lockstep/kernels/device.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::kernels::cuda {

/// Throws for a call that failed: an `OutOfMemoryError` if memory ran out, and otherwise an `Error`.
[[noreturn]] void raise_error(cudaError_t status, const char* call);

inline void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) raise_error(status, call);
}

/// For a first launch that failed. CUDA loads a kernel when it is first launched, into memory that our cache
/// may be holding. So if memory ran out, this empties the cache for another try; otherwise it throws.
void make_room_or_raise(cudaError_t status, Device device);

}  // namespace lockstep::kernels::cuda
