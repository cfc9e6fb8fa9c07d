// The CUDA runtime's calls for devices and errors.
#include <cuda_runtime_api.h>

#include "emulator/counting.h"
#include "emulator/intrinsics.h"
#include "emulator/state.h"

using namespace emulator;

namespace {

struct ErrorText {
  const char* name;
  const char* description;
};

ErrorText text_of(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return {"cudaSuccess", "no error"};
    case cudaErrorInvalidValue:
      return {"cudaErrorInvalidValue", "invalid argument"};
    case cudaErrorMemoryAllocation:
      return {"cudaErrorMemoryAllocation", "out of memory"};
    case cudaErrorInvalidConfiguration:
      return {"cudaErrorInvalidConfiguration", "invalid configuration argument"};
    case cudaErrorInvalidMemcpyDirection:
      return {"cudaErrorInvalidMemcpyDirection", "invalid copy direction for memcpy"};
    case cudaErrorInsufficientDriver:
      return {"cudaErrorInsufficientDriver", "CUDA driver version is insufficient for CUDA runtime version"};
    case cudaErrorInvalidDevice:
      return {"cudaErrorInvalidDevice", "invalid device ordinal"};
    case cudaErrorInvalidResourceHandle:
      return {"cudaErrorInvalidResourceHandle", "invalid resource handle"};
    case cudaErrorNotReady:
      return {"cudaErrorNotReady", "device not ready"};
    case cudaErrorStreamCaptureUnsupported:
      return {"cudaErrorStreamCaptureUnsupported", "operation not permitted when stream is capturing"};
    case cudaErrorStreamCaptureInvalidated:
      return {"cudaErrorStreamCaptureInvalidated", "operation failed due to a previous error during capture"};
    default:
      return {"unrecognized error code", "unrecognized error code"};
  }
}

int value_of(cudaDeviceAttr attribute) {
  switch (attribute) {
    // So few that grids stay small and grid-stride loops really loop.
    case cudaDevAttrMultiProcessorCount:
      return mode == Mode::kCompute ? 2 : 132;
    case cudaDevAttrComputeCapabilityMajor:
      return state().faults.architecture / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return state().faults.architecture % 10;
    case cudaDevAttrWarpSize:
      return kWarpSize;
    case cudaDevAttrMaxThreadsPerBlock:
      return kMaxBlockSize;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return 2048;
    case cudaDevAttrL2CacheSize:
      return 1 << 20;
    default:
      refuse(cudaErrorInvalidValue, "attribute ", attribute, " is not emulated");
  }
}

void require_device(int device) {
  require(device >= 0 && device < kDeviceCount, cudaErrorInvalidDevice, "there is no device ", device);
}

}  // namespace

// A program that must not time the emulator looks for this through a weak declaration.
extern "C" void lockstep_emulator_is_linked() {}

cudaError_t cudaGetDeviceCount(int* count) {
  return runtime_call(__func__, [&] {
    *count = kDeviceCount;
    return cudaSuccess;
  });
}

cudaError_t cudaSetDevice(int device) {
  return runtime_call(__func__, [&] {
    require_device(device);
    current_device = device;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDevice(int* device) {
  return runtime_call(__func__, [&] {
    *device = current_device;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  return runtime_call(__func__, [&] {
    require_device(device);
    *value = value_of(attr);
    return cudaSuccess;
  });
}

// cudnn-frontend reads only the architecture.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return runtime_call(__func__, [&] {
    require_device(device);
    *properties = {};
    properties->major = value_of(cudaDevAttrComputeCapabilityMajor);
    properties->minor = value_of(cudaDevAttrComputeCapabilityMinor);
    return cudaSuccess;
  });
}

cudaError_t cudaGetLastError() {
  const cudaError_t error = runtime_call(__func__, [] { return last_error; });
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorName(cudaError_t error) { return text_of(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return text_of(error).description; }
