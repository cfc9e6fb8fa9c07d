#include <numbers>

#include <lockstep/amp/grad_scaler.h>
#include <lockstep/core/autograd/engine.h>
#include <lockstep/core/autograd/replay_hooks.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/calls/update.h>
#include <lockstep/kernels/runtime/capture.h>

namespace lockstep::detail {
const std::shared_ptr<LossScale>& state_of(const amp::GradScaler& scaler) { return scaler.state_; }
}  // namespace lockstep::detail

namespace lockstep::amp {
namespace {

void check_scale(const char* op, const char* what, double scale) {
  if (!(scale >= kernels::ScaleUpdate::kSmallest && scale <= kernels::ScaleUpdate::kLargest)) {
    detail::fail(op, ": ", what, " must be between 2^-14 and 2^32, got ", scale);
  }
}

/// 2^floor(log2(scale) / 2). A differentiable gradient is divided by its seed, so in the second-order
/// pass the full scale would cancel itself and leave that pass to underflow; its root leaves half.
Tensor root_of(const Tensor& scale) {
  constexpr double kRoundingSlack = 1e-9;
  return pow(2, floor(log(scale.to(DType::F64)) / (2 * std::numbers::ln2) + kRoundingSlack)).to(DType::F32);
}

/// No step sees the results of a plain `grad`, so nothing else would bring the scale down to fit them.
void halve_on_overflow(const Tensor& scale, const std::vector<Tensor>& results) {
  Tensor finite = tensor(true);
  for (const Tensor& result : results) {
    if (result.defined()) finite = finite & isfinite(result).all();
  }
  scale.copy_(where(finite, scale, maximum(scale / 2, kernels::ScaleUpdate::kSmallest)));
}

}  // namespace

GradScaler::GradScaler(const GradScalerOptions& options) {
  check_scale("GradScaler", "init_scale", options.init_scale);
  if (options.growth_interval < 1)
    detail::fail("GradScaler: growth_interval must be at least 1, got ", options.growth_interval);
  if (!options.enabled) return;
  state_ = std::make_shared<detail::LossScale>();
  state_->scale = tensor(options.init_scale);
  state_->counters = zeros(sizeof(kernels::ScaleCounters) / sizeof(int64_t), {.dtype = DType::I64});
  state_->growth_interval = options.growth_interval;
}

void GradScaler::backward(const Tensor& loss, const BackwardOptions& options) {
  detail::run_backward(loss, options, state_);
}

std::vector<Tensor> GradScaler::grad(const Tensor& output, const std::vector<Tensor>& inputs,
                                     const GradOptions& options) {
  if (!state_) return detail::run_grad(output, inputs, options, ones({}, {.device = output.device()}));
  detail::note_scale(*state_);
  state_->move_to(output.device());
  if (options.create_graph) return detail::run_grad(output, inputs, options, root_of(state_->scale));
  std::vector<Tensor> results = detail::run_grad(output, inputs, options, state_->scale);
  halve_on_overflow(state_->scale, results);
  return results;
}

double GradScaler::get_scale() const {
  kernels::refuse_read_in_capture("get_scale");
  return state_ ? state_->scale.item() : 1;
}

StateDict GradScaler::state_dict() const {
  if (!state_) return {};
  return {{"scale", state_->scale.clone()}, {"counters", state_->counters.clone()}};
}

void GradScaler::load_state_dict(const StateDict& state) {
  const char* op = "load_state_dict";
  detail::check_names(op, state, state_dict());
  if (!state_) return;
  const Tensor& scale = state.at("scale");
  const Tensor counters = state.at("counters").detach();
  detail::check_shape(op, "scale", scale, {});
  detail::check_shape(op, "counters", counters, state_->counters.shape());
  check_scale(op, "scale", scale.item());
  state_->scale.fill_(scale.item());
  state_->counters.copy_(counters);
}

}  // namespace lockstep::amp
