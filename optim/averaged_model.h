#pragma once

#include <lockstep/nn/module.h>

namespace lockstep::optim {

struct AveragedModelOptions {
  /// What each update keeps of the average.
  double decay = 0.999;
  /// Averages floating-point buffers too, such as batch norm's statistics. Otherwise they are copied, as all
  /// other buffers are.
  bool use_buffers = false;
};

}  // namespace lockstep::optim

namespace lockstep::detail {

/// All of `optim::AveragedModel` that does not depend on the model's type.
class MovingAverage {
 public:
  /// After each step. The first update copies the model. With the step's `skipped`, one that was skipped does
  /// not count. It never waits for the device, and can be captured.
  void update_parameters(const nn::Module& model, const Tensor& skipped = {});

  /// "n_averaged", and the averaged model's state after "module.", as in PyTorch.
  StateDict state_dict() const;
  /// On an error nothing has been changed.
  void load_state_dict(const StateDict& state);

 protected:
  MovingAverage(std::unique_ptr<nn::Module> averaged, const optim::AveragedModelOptions& options);
  nn::Module& averaged() const { return *averaged_; }

 private:
  std::unique_ptr<nn::Module> averaged_;
  optim::AveragedModelOptions options_;
  Tensor count_;
};

}  // namespace lockstep::detail

namespace lockstep::optim {

/// An exponential moving average of a model. A module cannot be copied, so it takes a second one of the same
/// kind, which it freezes and keeps on the model's device. `Accelerator::prepare` saves and restores it.
template <std::derived_from<nn::Module> Model>
class AveragedModel : public detail::MovingAverage {
 public:
  explicit AveragedModel(Model second, const AveragedModelOptions& options = {})
      : MovingAverage(std::make_unique<Model>(std::move(second)), options),
        module(static_cast<Model&>(averaged())) {}

  template <class... Inputs>
  auto operator()(Inputs&&... inputs) const {
    return module(std::forward<Inputs>(inputs)...);
  }

  Model& module;
};

}  // namespace lockstep::optim
