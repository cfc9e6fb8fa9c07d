#pragma once

// Copies to a GPU that run beside its computation. Only a build with CUDA defines these, in
// cuda/runtime/upload.cc.

#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels::cuda {

class Event;

struct Upload {
  Buffer buffer;
  std::shared_ptr<const Event> copied;
};

/// Stages `source` in pinned memory, and queues its copy to a new buffer on the device's upload stream.
/// `source` may be reused at once.
Upload start_upload(Device device, const void* source, size_t bytes);

/// Makes this thread's later work on `device` wait for the copy. The host does not wait.
Buffer finish_upload(Device device, Upload upload);

}  // namespace lockstep::kernels::cuda
