// The CUDA runtime's calls that allocate, copy and fill.
#include <algorithm>
#include <cstring>

#include <cuda_runtime_api.h>

#include "emulator/counting.h"
#include "emulator/memory.h"
#include "emulator/state.h"
#include "emulator/streams.h"

using namespace emulator;

namespace {

constexpr size_t kMaxBytesAwaitingRecycling = size_t{256} << 20;

cudaError_t allocate_into(void** pointer, int device, size_t size, int64_t& counter) {
  require_safe_for_captures();
  void* memory = size == 0 ? nullptr : allocate(device, size);
  if (size > 0 && memory == nullptr) return cudaErrorMemoryAllocation;
  *pointer = memory;
  ++counter;
  return cudaSuccess;
}

// A real free waits for the device. Only its consequence is kept here, that enqueued work still finds the
// memory: running that work now would hide missing waits in a program that frees often.
cudaError_t free_allocation(void* pointer, bool pinned) {
  require_safe_for_captures();
  if (pointer == nullptr) return cudaSuccess;
  Allocation* allocation = find_allocation(pointer);
  if (!allocation || allocation->begin != pointer || allocation->is_freed() ||
      (allocation->device == kHost) != pinned) {
    refuse(cudaErrorInvalidValue, "cannot free ", describe_address(pointer));
  }
  release(*allocation);
  recycle_unused_memory();
  if (bytes_awaiting_recycling() > kMaxBytesAwaitingRecycling) finish_everything();
  return cudaSuccess;
}

// Returns null for pageable memory.
Allocation* require_copy_end(const void* address, size_t bytes, bool on_device, const char* name) {
  Allocation* allocation = find_allocation(address);
  const bool pageable = address != nullptr && !allocation && !is_device_address(address);
  const bool live = allocation && !allocation->is_freed() && allocation->holds(address, bytes);
  if (!(pageable || live) || is_device_address(address) != on_device) {
    refuse(cudaErrorInvalidValue, name, " needs ", bytes, " bytes of ", on_device ? "device" : "host",
           " memory, but points to ", describe_address(address));
  }
  if (allocation) note_required(*allocation);
  return allocation;
}

void copy(void* to, Allocation* destination, const void* from, const Allocation* source, size_t bytes) {
  const int64_t device_ends = int{is_device_address(to)} + int{is_device_address(from)};
  note_work({.name = "cudaMemcpyAsync", .bytes = static_cast<int64_t>(bytes) * device_ends});
  if (mode != Mode::kCompute && !is_device_address(to)) {
    std::memset(to, 0, bytes);
    return;
  }
  if (!keeps_transfer(bytes)) return;
  std::memcpy(to, from, bytes);
  if (!destination || destination->written.empty()) return;
  if (source && !source->written.empty()) {
    std::memcpy(&destination->written[destination->offset_of(to)], &source->written[source->offset_of(from)],
                bytes);
  } else {
    destination->set_written(to, bytes, true);
  }
}

}  // namespace

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return runtime_call(__func__, [&] {
    return allocate_into(pointer, current_device, size, state().counters.device_mallocs);
  });
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return runtime_call(__func__,
                      [&] { return allocate_into(pointer, kHost, size, state().counters.pinned_mallocs); });
}

cudaError_t cudaFree(void* pointer) {
  return runtime_call(__func__, [&] { return free_allocation(pointer, false); });
}

cudaError_t cudaFreeHost(void* pointer) {
  return runtime_call(__func__, [&] { return free_allocation(pointer, true); });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return runtime_call(__func__, [&] {
    *free = free_bytes(current_device);
    *total = total_bytes();
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t handle) {
  return runtime_call(__func__, [&] {
    Stream& stream = require_stream(handle, cudaErrorInvalidResourceHandle);
    if (bytes == 0) return cudaSuccess;
    const bool inferred = kind == cudaMemcpyDefault;
    const bool to_device = inferred ? is_device_address(to) : kind != cudaMemcpyDeviceToHost;
    const bool from_device = inferred ? is_device_address(from) : kind != cudaMemcpyHostToDevice;
    require(kind != cudaMemcpyHostToHost && (to_device || from_device), cudaErrorInvalidMemcpyDirection,
            "copies from host to host are not emulated");
    Allocation* destination = require_copy_end(to, bytes, to_device, "the destination");
    const Allocation* source = require_copy_end(from, bytes, from_device, "the source");
    require((to_device && destination->device == stream.device) ||
                (from_device && source->device == stream.device),
            cudaErrorInvalidValue, "neither end is on the stream's device, which is ", stream.device);
    if (source == destination) {
      const size_t first = source->offset_of(from);
      const size_t second = source->offset_of(to);
      require(std::max(first, second) - std::min(first, second) >= bytes, cudaErrorInvalidValue,
              "the source and the destination overlap");
    }
    if (stream.capture && (!source || !destination))
      invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported,
                 "capturing a pageable copy is not emulated");
    enqueue(stream, [=] { copy(to, destination, from, source, bytes); });
    Counters& counters = state().counters;
    ++counters.copies;
    // A pageable copy may block the host but need not, so it counts as a wait and is deferred all the same.
    if (!source || !destination) {
      ++counters.host_waits;
      counters.newest_awaited = stream.newest;
    }
    return cudaSuccess;
  });
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t handle) {
  return runtime_call(__func__, [&] {
    Stream& stream = require_stream(handle, cudaErrorInvalidResourceHandle);
    if (bytes == 0) return cudaSuccess;
    Allocation* allocation =
        &require_device_memory(pointer, bytes, stream.device, cudaErrorInvalidValue, "the destination");
    enqueue(stream, [=] {
      note_work({.name = "cudaMemsetAsync", .bytes = static_cast<int64_t>(bytes)});
      if (!keeps_transfer(bytes)) return;
      std::memset(pointer, value, bytes);
      allocation->set_written(pointer, bytes, true);
    });
    return cudaSuccess;
  });
}
