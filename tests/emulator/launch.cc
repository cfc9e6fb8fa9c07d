// Checks a kernel launch, enqueues it, and remembers which kernels have had one.
#include <algorithm>
#include <limits>
#include <unordered_map>
#include <vector>

#include "emulator/emulator.h"
#include "emulator/grid.h"
#include "emulator/intrinsics.h"
#include "emulator/memory.h"
#include "emulator/program.h"
#include "emulator/state.h"
#include "emulator/streams.h"

namespace emulator {
namespace {

struct Kernel {
  unsigned bound = 0;  // Looked up at the first launch.
  bool launched = false;
};

using Kernels = std::unordered_map<KernelAddress, Kernel>;

constinit bool tracks_launches = true;

bool fits(dim3 size, dim3 limit) {
  return size.x >= 1 && size.y >= 1 && size.z >= 1 && size.x <= limit.x && size.y <= limit.y &&
         size.z <= limit.z;
}

}  // namespace

bool register_kernel(KernelAddress kernel) {
  const std::lock_guard lock(state().mutex);
  return immortal<Kernels>().try_emplace(kernel).second;
}

cudaError_t enqueue_kernel(KernelAddress kernel, dim3 grid, dim3 block, cudaStream_t stream_handle,
                           ThreadFunction run_thread, const void* closure, size_t closure_size) {
  return runtime_call("launch", [&] {
    Stream& stream = require_current_stream(stream_handle, cudaErrorInvalidResourceHandle);
    const unsigned threads = block.x * block.y * block.z;
    if (!fits(grid, {std::numeric_limits<int32_t>::max(), 65535, 65535}) ||
        !fits(block, {kMaxBlockSize, kMaxBlockSize, 64}) || threads > kMaxBlockSize) {
      refuse(cudaErrorInvalidConfiguration, kernel_name(kernel), " cannot have a grid of ", to_string(grid),
             " with blocks of ", to_string(block));
    }
    Kernel& record = immortal<Kernels>()[kernel];
    if (record.bound == 0) record.bound = launch_bound(kernel);
    if (threads > record.bound) {
      refuse(cudaErrorInvalidValue, kernel_name(kernel), " has __launch_bounds__(", record.bound,
             "), but the block has ", threads, " threads");
    }
    if (state().faults.no_kernel_image) return cudaErrorNoKernelImageForDevice;
    if (has_fewer_free_bytes(stream.device, state().faults.kernels_need_bytes))
      return cudaErrorMemoryAllocation;
    record.launched |= tracks_launches;
    ++state().counters.launches;

    const auto* bytes = static_cast<const std::byte*>(closure);
    enqueue(stream, [launch = Launch{.kernel = kernel,
                                     .grid = grid,
                                     .block = block,
                                     .run_thread = run_thread,
                                     .closure = {bytes, bytes + closure_size},
                                     .device = stream.device,
                                     .enqueued_after = 0}]() mutable {
      launch.enqueued_after = running_serial() - 1;  // only now, since a graph runs it many times
      run_grid(launch);
    });
    return cudaSuccess;
  });
}

void track_launched_kernels(bool on) {
  const std::lock_guard lock(state().mutex);
  tracks_launches = on;
}

std::vector<std::string> kernels_never_launched() {
  const std::lock_guard lock(state().mutex);
  std::vector<std::string> names;
  for (const auto& [kernel, record] : immortal<Kernels>()) {
    if (!record.launched) names.push_back(kernel_name(kernel));
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace emulator
