// The CUDA runtime's calls for streams and events.
#include <algorithm>
#include <map>
#include <memory>

#include <cuda_runtime_api.h>

#include "emulator/state.h"
#include "emulator/streams.h"

using namespace emulator;

namespace {

// Callers must cope with "not ready", and a polling loop must end.
constexpr int kQueriesUntilReady = 4;

struct Event {
  int device = 0;
  bool timed = false;
  Marker marker = {};
  int queries = 0;
  std::shared_ptr<Capture> capture = {};  ///< In which it was last recorded.
};

using Events = std::map<cudaEvent_t, std::unique_ptr<Event>>;

Event& require_event(cudaEvent_t handle) {
  const auto found = immortal<Events>().find(handle);
  require(found != immortal<Events>().end(), cudaErrorInvalidResourceHandle,
          "the event is null or has been destroyed");
  return *found->second;
}

/// For a host that waits for the event or asks about it.
Event& require_uncaptured_event(cudaEvent_t handle) {
  Event& event = require_event(handle);
  if (event.capture)
    invalidate(*event.capture, cudaErrorCapturedEvent, "the event was recorded in a capture");
  require_safe_for_captures();
  return event;
}

void count_wait(int64_t serial) {
  Counters& counters = state().counters;
  ++counters.host_waits;
  counters.newest_awaited = std::max(counters.newest_awaited, serial);
}

cudaError_t wait_for(const Marker& marker) {
  count_wait(marker.serial);
  finish(marker);
  return cudaSuccess;
}

}  // namespace

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return runtime_call(__func__, [&] {
    require(flags == cudaStreamDefault || flags == cudaStreamNonBlocking, cudaErrorInvalidValue,
            "unknown flags ", flags);
    *handle = create_stream(current_device);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  return runtime_call(__func__, [&] {
    require_stream(handle, cudaErrorInvalidResourceHandle);
    destroy_stream(handle);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return runtime_call(__func__, [&] {
    Stream& stream = require_stream(handle, cudaErrorInvalidResourceHandle);
    if (stream.capture)
      invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported, "the stream is being captured");
    require_safe_for_captures();
    return wait_for(stream.end());
  });
}

// The event may belong to another device: this is how CUDA orders work across devices.
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
  return runtime_call(__func__, [&] {
    require(flags == cudaEventWaitDefault, cudaErrorInvalidValue, "flags are valid only in a capture");
    Stream& stream = require_stream(handle, cudaErrorInvalidResourceHandle);
    const Event& awaited = require_event(event);
    if (stream.capture && awaited.capture != stream.capture)
      invalidate(*stream.capture, cudaErrorStreamCaptureIsolation, "the event is from outside the capture");
    if (awaited.capture && !stream.capture)
      invalidate(*awaited.capture, cudaErrorStreamCaptureUnsupported, "forking a capture is not emulated");
    if (!stream.capture) enqueue(stream, nullptr, awaited.marker);
    ++state().counters.stream_waits;
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  return runtime_call(__func__, [&] {
    require((flags & ~(cudaEventBlockingSync | cudaEventDisableTiming)) == 0, cudaErrorInvalidValue, "flags ",
            flags, " are unknown or not emulated");
    auto event = std::make_unique<Event>(
        Event{.device = current_device, .timed = (flags & cudaEventDisableTiming) == 0});
    *handle = reinterpret_cast<cudaEvent_t>(event.get());
    immortal<Events>().emplace(*handle, std::move(event));
    ++state().counters.events_created;
    return cudaSuccess;
  });
}

// cudnn-frontend needs it to link.
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  return runtime_call(__func__, [&] {
    require_event(handle);
    immortal<Events>().erase(handle);
    ++state().counters.events_destroyed;
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream_handle) {
  return runtime_call(__func__, [&] {
    Event& event = require_event(handle);
    Stream& stream = require_stream(stream_handle, cudaErrorInvalidResourceHandle);
    require(event.device == stream.device, cudaErrorInvalidResourceHandle, "the event belongs to device ",
            event.device, " and the stream to device ", stream.device);
    event.marker = stream.end();
    event.queries = 0;
    event.capture = stream.capture;
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  return runtime_call(__func__, [&] {
    Event& event = require_uncaptured_event(handle);
    if (state().faults.queries_block) {
      finish(event.marker);
      return cudaSuccess;
    }
    if (!event.marker.is_reached() && ++event.queries < kQueriesUntilReady) return cudaErrorNotReady;
    return try_finish(event.marker) ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  return runtime_call(__func__, [&] { return wait_for(require_uncaptured_event(handle).marker); });
}

// The rules are checked, but no time ever passes: the emulator's speed says nothing about a GPU's.
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return runtime_call(__func__, [&] {
    const Event& first = require_uncaptured_event(start);
    const Event& last = require_uncaptured_event(end);
    require(first.timed && last.timed, cudaErrorInvalidResourceHandle, "an event has timing disabled");
    require(first.marker.stream != nullptr && last.marker.stream != nullptr, cudaErrorInvalidResourceHandle,
            "an event has not been recorded");
    require(first.device == last.device, cudaErrorInvalidResourceHandle, "the events are on two devices");
    if (!first.marker.is_reached() || !last.marker.is_reached()) return cudaErrorNotReady;
    *ms = 0;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return runtime_call(__func__, [] {
    require_no_capture(current_device);
    count_wait(finish_device(current_device));
    return cudaSuccess;
  });
}
