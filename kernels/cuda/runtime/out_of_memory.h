#pragma once

// For memory that does not come from our cache, such as what CUDA and its libraries allocate for themselves.

#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels::cuda {

[[noreturn]] inline void raise_out_of_memory_in(const char* call) {
  throw OutOfMemoryError(
      detail::concat("out of memory in ", call, "; use a smaller batch or free other tensors"));
}

/// Calls `attempt`. If that runs out of memory, which our cache may be holding, empties the cache and calls
/// it once more. A failed attempt must have queued nothing.
template <class Attempt>
auto retry_with_empty_cache(Device device, const Attempt& attempt) {
  try {
    return attempt();
  } catch (const OutOfMemoryError&) {
    runtime(device).empty_cache();
  }
  return attempt();
}

}  // namespace lockstep::kernels::cuda
