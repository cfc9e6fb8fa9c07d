#include <atomic>
#include <utility>

#include <lockstep/kernels/cuda/runtime/check.h>
#include <lockstep/kernels/cuda/runtime/per_device.h>
#include <lockstep/kernels/cuda/runtime/stream.h>
#include <lockstep/kernels/cuda/runtime/watch.h>
#include <lockstep/kernels/runtime/capture.h>

namespace lockstep::kernels::cuda {
namespace {

std::atomic<uintptr_t> streams_made = 0;
thread_local StreamGuard* innermost_guard = nullptr;

void make_current(Device device) { check(cudaSetDevice(device.index()), "cudaSetDevice"); }

// Events are reused and never destroyed: cudaEventDestroy takes a lock of the driver's, which a thread that
// is stuck behind a dead collective may hold. A wait that was queued for an event is not affected by its
// reuse.
using SpareEvents = SpareHandles<cudaEvent_t>;

// The device must be current.
cudaEvent_t create_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  return event;
}

}  // namespace

Stream::Stream(Device device) : device_(device), id_(++streams_made) {
  make_current(device);
  check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device.index()),
        "cudaDeviceGetAttribute");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  handle_.reset(stream, cudaStreamDestroy);
}

void Stream::wait(const Event& event) const {
  check(cudaStreamWaitEvent(handle(), event.handle(), cudaEventWaitDefault), "cudaStreamWaitEvent");
}

void Stream::synchronize() const { Event(*this).synchronize(); }

Event::Event(const Stream& stream) : handle_(nullptr, Recycle{stream.device()}) {
  make_current(device());
  handle_.reset(per_device<SpareEvents>(device()).take(create_event));
  check(cudaEventRecord(handle(), stream.handle()), "cudaEventRecord");
}

void Event::Recycle::operator()(cudaEvent_t event) const { per_device<SpareEvents>(device).give_back(event); }

bool Event::done() const {
  const cudaError_t status = cudaEventQuery(handle());
  if (status == cudaErrorNotReady) {
    cudaGetLastError();  // not a failure, but it may have been recorded as one
    return false;
  }
  check(status, "cudaEventQuery");
  return true;
}

void Event::synchronize() const {
  if (is_watched(device())) {
    for (const Backoff backoff; !done() && poll_watchers(device());) backoff.rest();
  }
  check(cudaEventSynchronize(handle()), "cudaEventSynchronize");
  poll_watchers(device());  // giving up on work also lets the event pass
}

StreamGuard::StreamGuard(Stream stream)
    : stream_(std::move(stream)), outer_(std::exchange(innermost_guard, this)) {}

StreamGuard::~StreamGuard() { innermost_guard = outer_; }

CUstream_st* stream_handle(Device device) { return activate(device).handle(); }

Stream& activate(Device device) {
  if (current_capture != nullptr && current_capture->device() != device)
    detail::fail("CudaGraph: the graph is for ", current_capture->device(), ", but its function uses ",
                 device);
  make_current(device);
  for (StreamGuard* guard = innermost_guard; guard != nullptr; guard = guard->outer_) {
    if (guard->stream_.device() == device) return guard->stream_;
  }
  return per_device<Stream>(device);
}

}  // namespace lockstep::kernels::cuda
