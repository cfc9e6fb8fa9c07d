#pragma once

#include <array>
#include <functional>
#include <limits>

#include <lockstep/core/tensor.h>
#include <lockstep/kernels/schedule.h>

namespace lockstep::optim {
class Optimizer;
}

namespace lockstep::detail {
class OptimizerImpl;
class OwnRule;
OptimizerImpl& impl_of(const optim::Optimizer& optimizer);
}  // namespace lockstep::detail

namespace lockstep::optim {

/// Parameters with settings of their own. What is unset comes from the optimizer's options.
struct ParamGroup {
  std::vector<Tensor> params = {};
  std::optional<double> lr = {};
  std::optional<std::array<double, 2>> betas = {};  ///< Adam, AdamW and optimizers of your own
  std::optional<double> eps = {};                   ///< all but SGD and Adafactor
  std::optional<double> momentum = {};              ///< SGD, RMSprop, Muon and optimizers of your own
  std::optional<double> weight_decay = {};
};

/// Device tensors, so that a step need not wait. Reading them does.
struct StepResult {
  /// The gradient norm before clipping: one f32 element per optimizer.
  Tensor grad_norm = {};
  /// A bool: whether a non-finite gradient or an out-of-range index stopped the step.
  Tensor skipped = {};
};

/// For an optimizer of your own. The first five are the defaults of what a `ParamGroup` can set.
struct OptimizerOptions {
  double lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double momentum = 0;
  double weight_decay = 0;
  /// Clips the norm of all this optimizer's gradients within the step. The gradients stay as they are.
  double max_grad_norm = std::numeric_limits<double>::infinity();
  Schedule schedule = {};
  int64_t max_consecutive_skips = 100;
  /// Any other numbers that the update depends on, so that ranks can compare them.
  std::vector<double> constants = {};
};

/// One parameter in one step of an optimizer of your own.
struct ParamUpdate {
  Tensor param;  ///< to be changed in place, as the state is
  Tensor grad;   ///< the true gradient, reduced over ranks and clipped; a copy
  /// By the names that the constructor was given. Each has the parameter's shape, and starts as zeros.
  StateDict state;
  /// Scalars that only the device knows: the rate after the schedule, in the parameter's dtype, and in f64
  /// the number of this parameter's update, from 1.
  Tensor lr;
  Tensor step;
  /// The settings of the parameter's group.
  std::array<double, 2> betas;
  double eps;
  double momentum;
  double weight_decay;
};

/// Steps several optimizers as one transaction: all apply, or all skip. Each clips on its own.
StepResult step(const std::vector<std::reference_wrapper<Optimizer>>& optimizers);

/// Parameters must be contiguous, and f32 or f64 once they have a gradient; for 16-bit arithmetic use
/// `amp::Autocast`. One that is listed twice counts once, and one without a gradient is not touched.
class Optimizer {
 public:
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  virtual ~Optimizer();

  /// Updates the parameters and the loss scale that their gradients came from. A non-finite gradient
  /// skips the step, which then changes no weight, moment, count or schedule. `max_consecutive_skips`
  /// of those in a row are an error that names the parameter (on a GPU, up to 8 steps later).
  /// Under `dist::DataParallel` it is collective.
  StepResult step();
  /// Afterwards the gradients are undefined. Their memory is kept, or cached, for the next backward.
  void zero_grad();

  /// A group's learning rate, before the schedule.
  double lr(size_t group = 0) const;
  /// Sets it for every group, or for one.
  void set_lr(double lr, std::optional<size_t> group = {});

  // These wait for the device, and raise any error that it has pending.

  /// The rate that the next step will use.
  double scheduled_lr(size_t group = 0) const;
  int64_t applied_steps() const;
  int64_t skipped_steps() const;
  /// A copy of the state. For the i-th parameter: "i.step" and, once they exist, its moments under
  /// PyTorch's names, such as "i.exp_avg", and "i.name", "i.namesake" and "i.group", which identify it. Also
  /// "applied_steps", "skipped_steps", "consecutive_skips", and "lr" per group.
  /// With `shard_optimizer` it is collective, and gathers all moments into each rank's host memory, which
  /// `Accelerator::save_state` avoids.
  StateDict state_dict() const;
  /// Matches parameters by name where both sides have names, and else by position. The state's learning rates
  /// replace the optimizer's, and a line on stderr says so if they differ. On an error nothing has been
  /// changed.
  void load_state_dict(const StateDict& state);

 protected:
  explicit Optimizer(std::unique_ptr<detail::OptimizerImpl> impl);
  /// For an optimizer of your own, which overrides `update`. `name` starts its errors, and `state` names what
  /// it keeps for each parameter.
  Optimizer(const std::string& name, const std::vector<std::string>& state,
            const std::vector<ParamGroup>& groups, const OptimizerOptions& options);

 private:
  friend detail::OptimizerImpl& detail::impl_of(const Optimizer& optimizer);
  friend class detail::OwnRule;
  detail::OptimizerImpl& impl() const;
  /// Updates one parameter with ordinary ops, which are not recorded. It should read nothing on the host, and
  /// keep all that changes in `state`: a GPU calls it in a skipped step too, and then puts the old values
  /// back, and a `CudaGraph` replays its ops without calling it. If it throws, the step has changed nothing.
  /// With `shard_optimizer`, only one rank calls it for each parameter.
  virtual void update(const ParamUpdate& step) const;

  std::unique_ptr<detail::OptimizerImpl> impl_;
};

template <class... More>
StepResult step(Optimizer& first, More&... more) {
  return step(std::vector<std::reference_wrapper<Optimizer>>{first, more...});
}

}  // namespace lockstep::optim
