#include <nvtx3/nvToolsExt.h>

#include <lockstep/kernels/cuda/runtime/allocator.h>
#include <lockstep/kernels/cuda/runtime/check.h>
#include <lockstep/kernels/cuda/runtime/per_device.h>
#include <lockstep/kernels/runtime/profiling.h>

namespace lockstep::kernels::cuda {
namespace {

class TimedEvent final : public DeviceMark {
 public:
  explicit TimedEvent(const Stream& stream) : stream_(stream) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDefault), "cudaEventCreateWithFlags");
    handle_.reset(event);
    check(cudaEventRecord(event, stream.handle()), "cudaEventRecord");
  }

  bool reached() const override {
    const cudaError_t status = cudaEventQuery(handle_.get());
    if (status != cudaErrorNotReady) check(status, "cudaEventQuery");
    if (status != cudaSuccess) cudaGetLastError();  // not a failure, but it may have been recorded as one
    return status == cudaSuccess;
  }

  double seconds_since(const DeviceMark& earlier) const override {
    const auto& start = static_cast<const TimedEvent&>(earlier);
    for (const TimedEvent* event : {&start, this}) {
      // Through the stream, whose wait gives up if a collective before it fails.
      if (!event->reached()) event->stream_.synchronize();
    }
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.handle_.get(), handle_.get()), "cudaEventElapsedTime");
    return milliseconds / 1e3;
  }

 private:
  Stream stream_;
  std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> handle_{nullptr, cudaEventDestroy};
};

}  // namespace

void reset_peak_memory(Device device) { per_device<Allocator>(device).reset_peak(); }
std::unique_ptr<DeviceMark> mark(Device device) { return std::make_unique<TimedEvent>(activate(device)); }
void push_range(const char* name) { nvtxRangePushA(name); }
void pop_range() { nvtxRangePop(); }

}  // namespace lockstep::kernels::cuda
