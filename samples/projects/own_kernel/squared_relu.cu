#include <cstdint>

namespace {

__global__ void squared_relu_kernel(const float* x, float* y, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) y[i] = x[i] <= 0 ? 0 : x[i] * x[i];
}

}  // namespace

const char* launch_squared_relu(const float* x, float* y, int64_t count, cudaStream_t stream) {
  if (count > 0) squared_relu_kernel<<<(count + 255) / 256, 256, 0, stream>>>(x, y, count);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
