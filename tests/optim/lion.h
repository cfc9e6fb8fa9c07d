#pragma once

// The docs quote this class.

#include <lockstep/lockstep.h>

namespace lockstep::test {

class Lion : public optim::Optimizer {
 public:
  explicit Lion(const std::vector<Tensor>& params,
                const optim::OptimizerOptions& options = {.lr = 1e-4, .betas = {0.9, 0.99}})
      : Optimizer("Lion", {"exp_avg"}, {{.params = params}}, options) {}

 private:
  void update(const optim::ParamUpdate& step) const override {
    const Tensor& average = step.state.at("exp_avg");
    const Tensor direction = sign(lerp(step.grad, average, step.betas[0]));
    step.param.sub_(step.lr * (direction + step.weight_decay * step.param));
    average.copy_(lerp(step.grad, average, step.betas[1]));
  }
};

}  // namespace lockstep::test
