#include <lockstep/optim/sgd.h>
#include <lockstep/optim/step/optimizer_impl.h>

namespace lockstep::optim {
namespace {

detail::OptimizerSettings settings_of(const SGDOptions& o) {
  const kernels::Hyperparameters defaults{.rule = o.nesterov ? kernels::Rule::Nesterov : kernels::Rule::Sgd,
                                          .lr = o.lr,
                                          .beta1 = o.momentum,
                                          .beta2 = o.dampening,
                                          .weight_decay = o.weight_decay};
  return {"SGD", defaults, o.max_grad_norm, o.schedule, o.max_consecutive_skips};
}

}  // namespace

SGD::SGD(const std::vector<Tensor>& params, const SGDOptions& options)
    : SGD(std::vector{ParamGroup{.params = params}}, options) {}
SGD::SGD(const std::vector<ParamGroup>& groups, const SGDOptions& options)
    : Optimizer(std::make_unique<detail::OptimizerImpl>(settings_of(options), groups)) {}

}  // namespace lockstep::optim
