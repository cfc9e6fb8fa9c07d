#pragma once

// The one way to start a kernel, and the only file that knows which compiler builds it.

#include <algorithm>
#include <type_traits>

#include <lockstep/kernels/cuda/runtime/check.h>
#include <lockstep/kernels/cuda/runtime/stream.h>
#include <lockstep/kernels/math/element.h>

// g++ must inline all that a kernel calls, as nvcc does. Otherwise the linker may pick the CPU backend's copy
// of a shared function, whose accesses the emulator cannot check.
#ifdef __CUDACC__
#define LOCKSTEP_KERNEL __global__ void
#else
#define LOCKSTEP_KERNEL __global__ __attribute__((flatten)) void
#endif

namespace lockstep::kernels::cuda {

/// The most threads in a block: eight such blocks fill a multiprocessor.
constexpr int kBlock = 256;

struct Grid {
  int64_t blocks;
  int threads;
};

/// A grid for a grid-stride loop over `items`, at least one. Two waves of blocks keep the device busy;
/// more would only cost scheduling. Few items get smaller blocks, so that they reach more multiprocessors.
inline Grid grid_for(const Stream& stream, int64_t items) {
  constexpr int kSmallestBlock = 64;
  int threads = kBlock;
  while (threads > kSmallestBlock && ceil_div(items, threads) < stream.multiprocessors()) threads /= 2;
  return {.blocks = std::min<int64_t>(ceil_div(items, threads), 16 * stream.multiprocessors()),
          .threads = static_cast<int>(std::min<int64_t>(items, threads))};
}

LOCKSTEP_KERNEL_CODE int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
LOCKSTEP_KERNEL_CODE int64_t thread_count() { return int64_t{gridDim.x} * blockDim.x; }

template <auto Kernel, class... Arguments>
void launch(Grid grid, const Stream& stream, const Arguments&... arguments) {
  static_assert(std::is_same_v<decltype(Kernel), void (*)(Arguments...)>, "arguments are not converted");
  const dim3 blocks(static_cast<unsigned>(grid.blocks));
  const dim3 threads(static_cast<unsigned>(grid.threads));
  for (const bool is_retry : {false, true}) {
#ifdef __CUDACC__
    void* pointers[] = {const_cast<Arguments*>(&arguments)...};
    const cudaError_t status = cudaLaunchKernel(reinterpret_cast<const void*>(Kernel), blocks, threads,
                                                pointers, 0, stream.handle());
#else
    const cudaError_t status = ::emulator::launch<Kernel>(blocks, threads, stream.handle(), arguments...);
#endif
    if (status == cudaSuccess) return;
    if (is_retry) raise_error(status, "cudaLaunchKernel");
    make_room_or_raise(status, stream.device());
  }
}

}  // namespace lockstep::kernels::cuda
