#pragma once

#include <lockstep/core/autograd.h>
#include <lockstep/optim/optimizer.h>

namespace lockstep::amp {
class GradScaler;
}

namespace lockstep::detail {
class LossScale;
const std::shared_ptr<LossScale>& state_of(const amp::GradScaler& scaler);
}  // namespace lockstep::detail

namespace lockstep::amp {

struct GradScalerOptions {
  /// Between 2^-14 and 2^32, the limits within which the scale stays.
  double init_scale = 65536;
  /// The scale doubles after this many clean steps, and halves after an overflow.
  int64_t growth_interval = 2000;
  /// If false the scale is always 1, so that one loop serves every precision.
  bool enabled = true;
};

/// Dynamic loss scaling. The scale exists only inside a backward call, so gradients are always true and
/// there is nothing to unscale or update. One scaler serves any optimizers, stepped in any order.
class GradScaler {
 public:
  explicit GradScaler(const GradScalerOptions& options = {});
  GradScaler(GradScaler&&) = default;
  GradScaler& operator=(GradScaler&&) = default;

  void backward(const Tensor& loss, const BackwardOptions& options = {});

  /// Like `lockstep::grad`, but protected from underflow. The results are true, and fp32 or wider.
  /// Like any scaled pass it can overflow; the results are then not finite, and the scale is halved
  /// (with `create_graph`, by the step that they spoil). On several ranks it is not collective: this rank's
  /// next passes use the lower scale, and all ranks take it at their next sync backward or step.
  std::vector<Tensor> grad(const Tensor& output, const std::vector<Tensor>& inputs,
                           const GradOptions& options = {});
  Tensor grad(const Tensor& output, const Tensor& input, const GradOptions& options = {}) {
    return grad(output, std::vector{input}, options)[0];
  }

  /// The same as `optim::step`: gradients remember their scaler, so either adjusts the scale.
  optim::StepResult step(const std::vector<std::reference_wrapper<optim::Optimizer>>& optimizers) {
    return optim::step(optimizers);
  }
  template <class... More>
  optim::StepResult step(optim::Optimizer& first, More&... more) {
    return optim::step(first, more...);
  }

  /// Waits for the device.
  double get_scale() const;
  /// A copy of "scale" and "counters".
  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  friend const std::shared_ptr<detail::LossScale>& detail::state_of(const GradScaler& scaler);

  std::shared_ptr<detail::LossScale> state_;  ///< null if not enabled
};

}  // namespace lockstep::amp
