#include <lockstep/optim/adam.h>
#include <lockstep/optim/step/optimizer_impl.h>

namespace lockstep::optim {
namespace {

template <class Options>
auto make(const char* name, kernels::Rule rule, const std::vector<ParamGroup>& groups, const Options& o) {
  const kernels::Hyperparameters defaults{.rule = rule,
                                          .lr = o.lr,
                                          .beta1 = o.betas[0],
                                          .beta2 = o.betas[1],
                                          .eps = o.eps,
                                          .weight_decay = o.weight_decay};
  return std::make_unique<detail::OptimizerImpl>(
      detail::OptimizerSettings{name, defaults, o.max_grad_norm, o.schedule, o.max_consecutive_skips},
      groups);
}

}  // namespace

Adam::Adam(const std::vector<Tensor>& params, const AdamOptions& options)
    : Adam(std::vector{ParamGroup{.params = params}}, options) {}
Adam::Adam(const std::vector<ParamGroup>& groups, const AdamOptions& options)
    : Optimizer(make("Adam", kernels::Rule::Adam, groups, options)) {}

AdamW::AdamW(const std::vector<Tensor>& params, const AdamWOptions& options)
    : AdamW(std::vector{ParamGroup{.params = params}}, options) {}
AdamW::AdamW(const std::vector<ParamGroup>& groups, const AdamWOptions& options)
    : Optimizer(make("AdamW", kernels::Rule::AdamW, groups, options)) {}

}  // namespace lockstep::optim
