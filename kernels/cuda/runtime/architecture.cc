#include <lockstep/kernels/cuda/runtime/architecture.h>
#include <lockstep/kernels/cuda/runtime/check.h>

namespace lockstep::kernels::cuda {

int architecture_of(int device_index) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device_index), "cudaDeviceGetAttribute");
    return value;
  };
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
}

std::string explain_missing_code(int device_index) {
  const int card = architecture_of(device_index);
  const std::string problem = detail::concat("cuda:", device_index, " is sm_", card,
                                             ", and Lockstep was built for " LOCKSTEP_CUDA_ARCHITECTURES);
  if (card < kOldestArchitecture) {
    return detail::concat(problem, "; no CMAKE_CUDA_ARCHITECTURES can help, since CUDA 13 needs sm_",
                          kOldestArchitecture, " or newer");
  }
  return detail::concat(problem, "; build it again with -DCMAKE_CUDA_ARCHITECTURES=", card);
}

}  // namespace lockstep::kernels::cuda
