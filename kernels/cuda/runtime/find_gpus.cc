#include <cuda_runtime_api.h>

#include <lockstep/kernels/cuda/runtime/architecture.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels::cuda {
namespace {

std::string reason_for(cudaError_t status) {
  if (status == cudaErrorNoDevice) return "no NVIDIA GPU was found";
  if (status == cudaErrorStubLibrary) return "only a stub of the NVIDIA driver was found";
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  // A missing driver and an old one give the same error.
  return detail::concat("no NVIDIA driver was found that supports CUDA ", CUDART_VERSION / 1000);
}

}  // namespace

FoundGpus find_gpus() {
  int count = 0;
  cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) {
    // CUDA numbers the fastest card first.
    if (architecture_of(0) < kOldestArchitecture) return {.count = 0, .why_none = explain_missing_code(0)};
    return {.count = count, .why_none = {}};
  }
  if (status == cudaSuccess) status = cudaErrorNoDevice;
  const std::string reason = reason_for(status);
  cudaGetLastError();
  return {.count = 0, .why_none = detail::concat(reason, " (CUDA error ", static_cast<int>(status), ")")};
}

}  // namespace lockstep::kernels::cuda
