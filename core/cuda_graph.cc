// Decides for each call whether to run it eagerly, capture it or replay it.

#include <algorithm>

#include <lockstep/core/capture/captured_step.h>
#include <lockstep/core/cuda_graph.h>
#include <lockstep/core/ops/random.h>
#include <lockstep/core/tensor/memory_format.h>
#include <lockstep/core/tensor/op_observer.h>
#include <lockstep/kernels/runtime/trace.h>

namespace lockstep::detail {
namespace {

using Tensors = std::vector<Tensor>;

constexpr int64_t kMostWarmUps = 1024;

/// What a call is given: its inputs' layouts, and the state of its thread.
struct Signature {
  Signature(Device device, const Tensors& inputs)
      : modes(thread_modes), generator(current_generator()), fault(kernels::runtime(device).fault()) {
    for (const Tensor& input : inputs) {
      layouts.emplace_back();
      if (input.defined()) layouts.back().emplace(input.shape(), input.dtype(), format_of(input));
    }
  }

  bool operator==(const Signature& other) const {
    return layouts == other.layouts && modes.grad == other.modes.grad &&
           modes.autocast == other.modes.autocast && modes.tf32 == other.modes.tf32 &&
           generator.lock() == other.generator.lock() && fault == other.fault;
  }

  std::vector<std::optional<std::tuple<Shape, DType, MemoryFormat>>> layouts;
  Modes modes;
  std::weak_ptr<GeneratorImpl> generator;
  const kernels::Fault* fault;  ///< each thread has its own
};

template <class Convert>
Tensors map_defined(const Tensors& tensors, const Convert& convert) {
  const auto modes = plain_modes();
  Tensors results;
  results.reserve(tensors.size());
  for (const Tensor& tensor : tensors) results.push_back(tensor.defined() ? convert(tensor) : tensor);
  return results;
}

Tensors detached(const Tensors& tensors) { return map_defined(tensors, std::mem_fn(&Tensor::detach)); }
Tensors cloned(const Tensors& tensors) { return map_defined(tensors, std::mem_fn(&Tensor::clone)); }

struct Captured {
  Captured(Device device, Signature given, Tensors own_inputs)
      : signature(std::move(given)), inputs(std::move(own_inputs)), step(kernels::begin_capture(device)) {}

  Signature signature;
  Tensors inputs;
  CapturedStep step;
  Tensors outputs;
  std::weak_ptr<GeneratorImpl> last_generator;  ///< `Accelerator::autocast` may leave the thread another
  bool replayed = false;
};

}  // namespace

class CudaGraphImpl {
 public:
  CudaGraphImpl(Device device, CudaGraph::Function function)
      : device_(device), function_(std::move(function)) {
    if (!function_) fail("CudaGraph: the function is empty");
  }

  Tensors call(const Tensors& inputs) {
    if (!kernels::can_capture(device_)) return function_(inputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i].defined() || !inputs[i].requires_grad()) continue;
      fail("CudaGraph: input ", i, " requires a gradient, which cannot flow out of a graph; detach() it");
    }
    // An outer capture, a checkpoint, a profiler and a search for NaN each have to see the ops.
    if (step_in_capture != nullptr || current_observer != nullptr || kernels::current_tracer != nullptr ||
        detecting_anomalies)
      return run_eagerly(inputs);

    const Signature signature(device_, inputs);
    if (captured_ && !captured_->step.change().empty()) discard();
    if (captured_ && captured_->signature == signature) return replay(inputs);
    // One odd call, such as an epoch's last batch, does not cost the capture.
    const int64_t alike = previous_ == signature ? warm_ups_ : 0;
    if (captured_ && alike > 0) discard();
    warm_ups_ = 0;
    if (alike >= warm_ups_needed_) return capture(signature, inputs);
    Tensors outputs = run_eagerly(inputs);
    previous_ = signature;
    warm_ups_ = alike + 1;
    return outputs;
  }

  int64_t replays() const { return replays_; }

  void reset() {
    kernels::refuse_in_capture("CudaGraph::reset");
    captured_.reset();
    warm_ups_ = 0;
  }

 private:
  /// As a replay will see them, since rounding may depend on the layout.
  Tensors placed(const Tensors& inputs) const {
    return map_defined(inputs, [&](const Tensor& input) {
      const MemoryFormat format = format_of(input);
      Tensor placed = input.to(device_).to(format).detach();
      placed.impl().opted_in = format == MemoryFormat::ChannelsLast;
      return placed;
    });
  }

  /// The results are copies, as a replay's are.
  Tensors run_eagerly(const Tensors& inputs) const { return cloned(run(placed(inputs))); }

  Tensors run(const Tensors& inputs) const {
    const auto writes = [&](size_t i) { return inputs[i].defined() ? version(inputs[i]) : 0; };
    std::vector<uint64_t> before(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) before[i] = writes(i);
    Tensors outputs = detached(function_(detached(inputs)));
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (writes(i) == before[i]) continue;
      fail("CudaGraph: the function wrote to input ", i,
           ", of which a replay has only a copy; clone() it, or let the function refer to the tensor itself");
    }
    return outputs;
  }

  /// Capturing is slow, so each capture that was never replayed doubles the wait for the next.
  void discard() {
    warm_ups_needed_ = captured_->replayed ? 1 : std::min(2 * warm_ups_needed_, kMostWarmUps);
    reset();
  }

  Tensors capture(const Signature& signature, const Tensors& inputs) {
    auto captured = std::make_unique<Captured>(device_, signature, cloned(placed(inputs)));
    CapturedStep& step = captured->step;
    std::exception_ptr thrown;
    try {
      captured->outputs = run(captured->inputs);
    } catch (...) {
      thrown = std::current_exception();
    }
    // After an exception too: the host has counted what was recorded so far, so the device must catch up.
    const std::string nothing_done = "CudaGraph: the capture failed, and none of this call's work was done: ";
    try {
      step.finish();
    } catch (const OutOfMemoryError& error) {
      throw OutOfMemoryError(nothing_done + error.what());
    } catch (const Error& error) {
      fail(nothing_done, error.what());
    }
    if (thrown) std::rethrow_exception(thrown);
    if (const std::string open = step.left_open(); !open.empty())
      fail("CudaGraph: a capture must cover whole steps, but ", open);

    Tensors outputs = cloned(captured->outputs);
    captured->last_generator = current_generator();
    // Once, this may be state that the function sets up. Twice, it is what every call does.
    if (const std::string change = step.change(); !change.empty()) {
      if (!std::exchange(undid_itself_, true)) return outputs;
      fail("CudaGraph: the function cannot be replayed, because in each call ", change,
           "; keep what it updates on the GPU, write it in place (as in total.add_(x)), and leave modes and "
           "gradients as they were found");
    }
    undid_itself_ = false;
    captured_ = std::move(captured);
    captured_->step.poll();
    return outputs;
  }

  Tensors replay(const Tensors& inputs) {
    {
      const auto modes = plain_modes();
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (inputs[i].defined()) captured_->inputs[i].copy_(inputs[i]);
      }
    }
    captured_->step.replay();
    if (auto generator = captured_->last_generator.lock()) current_generator() = std::move(generator);
    captured_->replayed = true;
    warm_ups_ = 0;
    ++replays_;
    Tensors outputs = cloned(captured_->outputs);
    captured_->step.poll();
    return outputs;
  }

  Device device_;
  CudaGraph::Function function_;
  std::unique_ptr<Captured> captured_;
  std::optional<Signature> previous_;
  int64_t warm_ups_ = 0;  ///< the eager calls in a row that had `previous_`
  int64_t warm_ups_needed_ = 1;
  bool undid_itself_ = false;  ///< whether the last capture no longer held when its own call ended
  int64_t replays_ = 0;
};

}  // namespace lockstep::detail

namespace lockstep {

CudaGraph::CudaGraph(Device device, Function function)
    : impl_(std::make_unique<detail::CudaGraphImpl>(device, std::move(function))) {}
CudaGraph::CudaGraph(CudaGraph&&) noexcept = default;
CudaGraph& CudaGraph::operator=(CudaGraph&&) noexcept = default;
CudaGraph::~CudaGraph() = default;

detail::CudaGraphImpl& CudaGraph::impl() const {
  if (!impl_) detail::fail("CudaGraph: this graph was moved from");
  return *impl_;
}

std::vector<Tensor> CudaGraph::operator()(const std::vector<Tensor>& inputs) { return impl().call(inputs); }
int64_t CudaGraph::replays() const { return impl().replays(); }
void CudaGraph::reset() { impl().reset(); }

}  // namespace lockstep
