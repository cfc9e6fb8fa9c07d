// The CUDA runtime's calls for stream capture and graphs.
#include "emulator/capture.h"

#include <map>
#include <memory>

#include "emulator/streams.h"

namespace emulator {
namespace {

/// Both a graph and its executables, which share it, since nothing here edits a graph.
using Recorded = std::shared_ptr<const Capture>;

template <class Handle>
class Handles {
 public:
  Handle add(const Recorded& recorded) {
    auto entry = std::make_unique<Recorded>(recorded);
    const auto handle = reinterpret_cast<Handle>(entry.get());  // NOLINT(readability-qualified-auto)
    entries_.emplace(handle, std::move(entry));
    return handle;
  }

  const Recorded& at(Handle handle) const {
    const auto found = entries_.find(handle);
    require(found != entries_.end(), cudaErrorInvalidValue, "the graph is null or has been destroyed");
    return *found->second;
  }

  cudaError_t destroy(Handle handle) {
    at(handle);
    entries_.erase(handle);
    return cudaSuccess;
  }

 private:
  std::map<Handle, std::unique_ptr<Recorded>> entries_;
};

struct Graphs {
  std::vector<std::shared_ptr<Capture>> open;
  Handles<cudaGraph_t> graphs;
  Handles<cudaGraphExec_t> executables;
};

Graphs& graphs() { return immortal<Graphs>(); }

/// Returns false if the device has no room for that.
bool upload(const Capture& graph) {
  if (!has_fewer_free_bytes(graph.device, state().faults.graph_uploads_need_bytes)) graph.uploaded = true;
  return graph.uploaded;
}

}  // namespace

void invalidate(Capture& capture, cudaError_t status, const char* reason) {
  capture.invalidated = true;
  refuse(status, reason);
}

void require_safe_for_captures() {
  for (const auto& capture : graphs().open) {
    const bool own = capture->thread == std::this_thread::get_id();
    if (own ? capture->mode != cudaStreamCaptureModeRelaxed : capture->mode == cudaStreamCaptureModeGlobal)
      invalidate(*capture, cudaErrorStreamCaptureUnsupported, "the mode of a capture forbids this call");
  }
}

void require_no_capture(int device) {
  for (const auto& capture : graphs().open) {
    if (capture->device == device)
      invalidate(*capture, cudaErrorStreamCaptureUnsupported, "a stream of the device is being captured");
  }
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return runtime_call(__func__, [&] {
    Stream& stream = require_stream(handle, cudaErrorStreamCaptureUnsupported);
    require(!stream.capture, cudaErrorIllegalState, "the stream is being captured already");
    stream.capture = std::make_shared<Capture>(Capture{.mode = mode, .device = stream.device});
    graphs().open.push_back(stream.capture);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  return runtime_call(__func__, [&] {
    *graph = nullptr;
    Stream* stream = find_stream(handle);
    require(stream != nullptr && stream->capture, cudaErrorIllegalState, "the stream is not being captured");
    require(stream->capture->mode == cudaStreamCaptureModeRelaxed ||
                stream->capture->thread == std::this_thread::get_id(),
            cudaErrorStreamCaptureWrongThread, "another thread began the capture");
    std::erase(graphs().open, stream->capture);
    std::shared_ptr<Capture> capture = std::move(stream->capture);
    require(!capture->invalidated, cudaErrorStreamCaptureInvalidated, "an earlier error spoiled the capture");
    *graph = graphs().graphs.add(std::move(capture));
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return runtime_call(__func__, [&] {
    require(flags == 0, cudaErrorInvalidValue, "flags ", flags, " are not emulated");
    if (has_fewer_free_bytes(current_device, state().faults.graphs_need_bytes))
      return cudaErrorMemoryAllocation;
    *executable = graphs().executables.add(graphs().graphs.at(graph));
    return cudaSuccess;
  });
}

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t handle) {
  return runtime_call(__func__, [&] {
    require_current_stream(handle, cudaErrorInvalidResourceHandle);
    return upload(*graphs().executables.at(executable)) ? cudaSuccess : cudaErrorMemoryAllocation;
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  return runtime_call(__func__, [&] {
    const Recorded graph = graphs().executables.at(executable);
    Stream& stream = require_current_stream(handle, cudaErrorInvalidResourceHandle);
    if (stream.capture)
      invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported, "the stream is being captured");
    require(stream.device == graph->device, cudaErrorInvalidValue, "the graph is for device ", graph->device);
    if (!upload(*graph)) return cudaErrorMemoryAllocation;
    for (const GraphNode& node : graph->nodes) {
      for (const AllocationId& memory : node.memory) {
        if (!memory.is_live())
          fail("cudaGraphLaunch: the graph uses memory that was freed since its capture");
      }
    }
    ++state().counters.graph_launches;
    enqueue(stream, [graph] {
      for (const GraphNode& node : graph->nodes) node.work();
    });
    return cudaSuccess;
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return runtime_call(__func__, [&] { return graphs().graphs.destroy(graph); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return runtime_call(__func__, [&] { return graphs().executables.destroy(executable); });
}
