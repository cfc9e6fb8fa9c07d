#include <lockstep/kernels/cuda/runtime/architecture.h>
#include <lockstep/kernels/cuda/runtime/check.h>
#include <lockstep/kernels/cuda/runtime/out_of_memory.h>

namespace lockstep::kernels::cuda {

void raise_error(cudaError_t status, const char* call) {
  cudaGetLastError();  // or a library would take this error for its own
  if (status == cudaErrorMemoryAllocation) raise_out_of_memory_in(call);
  const bool lacks_code =
      status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion;
  int index = 0;
  const std::string reason = lacks_code && cudaGetDevice(&index) == cudaSuccess ? explain_missing_code(index)
                                                                                : cudaGetErrorString(status);
  detail::fail(call, ": ", reason, " (CUDA error ", static_cast<int>(status), ")",
               status == cudaErrorInitializationError
                   ? "; a child of fork() cannot use the GPU if its parent has"
                   : "");
}

void make_room_or_raise(cudaError_t status, Device device) {
  if (status != cudaErrorMemoryAllocation) raise_error(status, "cudaLaunchKernel");
  cudaGetLastError();
  runtime(device).empty_cache();
}

}  // namespace lockstep::kernels::cuda
