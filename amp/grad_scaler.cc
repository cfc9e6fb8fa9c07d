#include <numbers>

#include <lockstep/amp/grad_scaler.h>
#include <lockstep/core/autograd/engine.h>
#include <lockstep/core/autograd/replay_hooks.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/loading.h>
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

Tensor all_finite(const std::vector<Tensor>& results) {
  Tensor finite = tensor(true);
  for (const Tensor& result : results) {
    if (result.defined()) finite = finite & isfinite(result).all();
  }
  return finite;
}

}  // namespace

GradScaler::GradScaler(const GradScalerOptions& options) {
  check_scale("GradScaler", "init_scale", options.init_scale);
  if (options.growth_interval < 1)
    detail::fail("GradScaler: growth_interval must be at least 1, got ", options.growth_interval);
  if (!options.enabled) return;
  state_ = std::make_shared<detail::LossScale>(options.init_scale, options.growth_interval);
  detail::latest_loss_scale = state_;
}

void GradScaler::backward(const Tensor& loss, const BackwardOptions& options) {
  detail::run_backward(loss, options, state_);
}

std::vector<Tensor> GradScaler::grad(const Tensor& output, const std::vector<Tensor>& inputs,
                                     const GradOptions& options) {
  if (!state_) return detail::run_grad(output, inputs, options, ones({}, {.device = output.device()}));
  detail::note_scale(*state_);
  state_->move_to(output.device());
  if (options.create_graph) return detail::run_grad(output, inputs, options, root_of(state_->own.scale));
  std::vector<Tensor> results = detail::run_grad(output, inputs, options, state_->own.scale);
  // No step sees these results, so nothing else would bring the scale down to fit them.
  state_->halve_unless(all_finite(results));
  return results;
}

double GradScaler::get_scale() const {
  kernels::refuse_read_in_capture("get_scale");
  return state_ ? state_->shown().scale.item() : 1;
}

StateDict GradScaler::state_dict() const {
  if (!state_) return {};
  const auto [scale, counters] = state_->shown().clone();
  return {{"scale", scale}, {"counters", counters}};
}

void GradScaler::load_state_dict(const StateDict& state) {
  const char* op = "load_state_dict";
  detail::check_names(op, state, state_dict());
  if (!state_) return;
  const Tensor& scale = state.at("scale");
  const Tensor& counters = state.at("counters");
  detail::check_loadable(op, "scale", scale, {}, DType::F32);
  detail::check_loadable(op, "counters", counters, state_->own.counters.shape(), DType::I64);
  check_scale(op, "scale", scale.item());
  state_->own.scale.fill_(scale.item());
  state_->own.counters.copy_(counters.detach());
  state_->agreed.reset();
  state_->needs_agreement = true;
}

}  // namespace lockstep::amp
