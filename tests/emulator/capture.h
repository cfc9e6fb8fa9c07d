// Stream capture: what it records, and what it forbids meanwhile.
#pragma once

#include <functional>
#include <thread>
#include <vector>

#include <cuda_runtime_api.h>

#include "emulator/memory.h"

namespace emulator {

struct GraphNode {
  std::function<void()> work;
  /// What a copy, a fill or a library call was checked against. Kernels are checked as they run.
  std::vector<AllocationId> memory;
};

struct Capture {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread = std::this_thread::get_id();
  int device = 0;
  bool invalidated = false;
  std::vector<GraphNode> nodes = {};
  mutable bool uploaded = false;
};

/// Refuses a call that conflicts with `capture`, which then can only be ended.
[[noreturn]] void invalidate(Capture& capture, cudaError_t status, const char* reason);

/// For the calls that CUDA deems unsafe, such as cudaMalloc: refuses unless every capture's mode allows them.
void require_safe_for_captures();
/// For a call that waits for the whole device.
void require_no_capture(int device);

}  // namespace emulator
