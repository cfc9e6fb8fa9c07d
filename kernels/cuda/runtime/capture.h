#pragma once

#include <optional>
#include <vector>

#include <lockstep/kernels/cuda/runtime/allocator.h>
#include <lockstep/kernels/runtime/capture.h>

namespace lockstep::kernels::cuda {

/// A CUDA graph, captured on a stream of its own so that other threads can go on using the compute stream.
class StreamCapture final : public Capture {
 public:
  explicit StreamCapture(Device device);
  ~StreamCapture() override;
  StreamCapture(const StreamCapture&) = delete;
  StreamCapture& operator=(const StreamCapture&) = delete;

  /// This thread's, if it is for `device`.
  static StreamCapture* current(Device device);

  Device device() const override { return home_.device(); }
  void* constant(const void* source, size_t bytes) override;
  void end() override;
  void launch() override;

  // What the runtime does instead of its usual while this records.

  Allocation allocate(size_t bytes) { return allocator_.allocate(bytes, pool_); }
  void release(const Allocation& allocation) noexcept;
  void write(void* data, const void* source, size_t bytes);
  Fault* fault() const { return fault_; }

 private:
  struct Constant {
    Allocation memory;
    std::vector<char> unsent;
  };

  cudaError_t stop(cudaGraph_t& graph) noexcept;
  void release_held() noexcept;

  Stream home_;  ///< where it is launched
  Allocator& allocator_;
  Fault* fault_;
  Stream recorder_;
  uintptr_t pool_ = 0;
  std::optional<StreamGuard> guard_;  ///< while it records
  std::vector<Constant> constants_;
  std::vector<Allocation> held_;  ///< older memory that was released, but which the first launch may use
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace lockstep::kernels::cuda
