#include <utility>

#include <lockstep/kernels/cuda/runtime/capture.h>
#include <lockstep/kernels/cuda/runtime/check.h>
#include <lockstep/kernels/cuda/runtime/out_of_memory.h>
#include <lockstep/kernels/cuda/runtime/per_device.h>

namespace lockstep::kernels::cuda {
namespace {

// Never destroyed, because cuDNN's handle remembers the last stream that it ran on.
using SpareStreams = SpareHandles<Stream>;

}  // namespace

StreamCapture::StreamCapture(Device device)
    : home_(activate(device)),
      allocator_(per_device<Allocator>(device)),
      fault_(runtime(device).fault()),
      recorder_(per_device<SpareStreams>(device).take([device] { return Stream(device); })) {
  // The pool needs about as much as the eager calls have left in the cache, and cannot use that.
  allocator_.empty_cache();
  // In the other modes this thread could not call cudaMalloc, nor a library make a plan.
  check(cudaStreamBeginCapture(recorder_.handle(), cudaStreamCaptureModeRelaxed), "cudaStreamBeginCapture");
  pool_ = allocator_.open_pool(home_);
  guard_.emplace(recorder_);
  current_capture = this;
}

// A launch that is still running keeps the executable alive, and the memory returns in the stream's order.
StreamCapture::~StreamCapture() {
  if (cudaGraph_t graph = nullptr; guard_ && stop(graph) == cudaSuccess) cudaGraphDestroy(graph);
  if (executable_ != nullptr) cudaGraphExecDestroy(executable_);
  cudaGetLastError();
  release_held();
  for (const Constant& constant : constants_) allocator_.release(constant.memory);
  allocator_.close_pool(pool_);
}

StreamCapture* StreamCapture::current(Device device) {
  auto* capture = static_cast<StreamCapture*>(current_capture);
  return capture != nullptr && capture->device() == device ? capture : nullptr;
}

// Not from the pool, where earlier work of the same graph may have written the block.
void* StreamCapture::constant(const void* source, size_t bytes) {
  const auto* first = static_cast<const char*>(source);
  Constant& constant = constants_.emplace_back(Constant{.memory = {}, .unsent = {first, first + bytes}});
  constant.memory = allocator_.allocate(bytes, home_.id());
  return constant.memory.data;
}

void StreamCapture::write(void* data, const void* source, size_t bytes) {
  if (bytes == 0) return;
  check(cudaMemcpyAsync(data, constant(source, bytes), bytes, cudaMemcpyDeviceToDevice, recorder_.handle()),
        "cudaMemcpyAsync");
}

void StreamCapture::release(const Allocation& allocation) noexcept {
  if (Allocator::pool_of(allocation) == pool_) return allocator_.release(allocation);
  held_.push_back(allocation);
}

void StreamCapture::release_held() noexcept {
  for (const Allocation& allocation : std::exchange(held_, {})) allocator_.release(allocation);
}

cudaError_t StreamCapture::stop(cudaGraph_t& graph) noexcept {
  current_capture = nullptr;
  guard_.reset();
  const cudaError_t status = cudaStreamEndCapture(recorder_.handle(), &graph);
  per_device<SpareStreams>(device()).give_back(recorder_);
  return status;
}

void StreamCapture::end() {
  cudaGraph_t graph = nullptr;
  check(stop(graph), "cudaStreamEndCapture");
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owned(graph, cudaGraphDestroy);
  activate(device());
  executable_ = retry_with_empty_cache(device(), [&] {
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph, 0), "cudaGraphInstantiate");
    return executable;
  });
  // Otherwise the first launch would allocate for this, where it cannot be repeated.
  retry_with_empty_cache(
      device(), [&] { check(cudaGraphUpload(executable_, activate(device()).handle()), "cudaGraphUpload"); });
  for (Constant& constant : constants_) {
    runtime(device()).write(constant.memory.data, constant.unsent.data(), constant.memory.bytes);
    constant.unsent = std::vector<char>();
  }
}

void StreamCapture::launch() {
  check(cudaGraphLaunch(executable_, activate(device()).handle()), "cudaGraphLaunch");
  release_held();
}

std::unique_ptr<Capture> begin_capture(Device device) { return std::make_unique<StreamCapture>(device); }

}  // namespace lockstep::kernels::cuda
