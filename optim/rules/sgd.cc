#include <lockstep/optim/sgd.h>
#include <lockstep/optim/step/optimizer_impl.h>

namespace lockstep::optim {
namespace {

using namespace detail;
using kernels::Hyperparameters;
using kernels::RuleKind;

class SgdRule final : public Rule {
 public:
  explicit SgdRule(const SGDOptions& o)
      : Rule("SGD", {.rule = o.nesterov ? RuleKind::Nesterov : RuleKind::Sgd,
                     .lr = o.lr,
                     .weight_decay = o.weight_decay,
                     .sgd = {.momentum = o.momentum, .dampening = o.dampening}}) {}

  void resolve(const ParamGroup& group, Hyperparameters& settings) const override {
    if (group.betas || group.eps) fail(name, ": a group sets betas or eps, which are Adam's; set momentum");
    auto& [momentum, dampening] = settings.sgd;
    momentum = group.momentum.value_or(momentum);
    check_setting(name, "momentum", momentum);
    check_setting(name, "dampening", dampening);
    if (settings.rule == RuleKind::Nesterov && (momentum == 0 || dampening != 0))
      fail(name, ": nesterov needs a momentum and no dampening");
  }

  std::vector<double> own_settings(const Hyperparameters& settings) const override {
    return {settings.sgd.momentum, settings.sgd.dampening};
  }

  std::vector<ParameterState> state_for(const Shape& parameter,
                                        const Hyperparameters& settings) const override {
    if (settings.sgd.momentum == 0) return {};
    return {{"momentum_buffer", parameter}};
  }
};

}  // namespace

SGD::SGD(const std::vector<Tensor>& params, const SGDOptions& options)
    : SGD(std::vector{ParamGroup{.params = params}}, options) {}
SGD::SGD(const std::vector<ParamGroup>& groups, const SGDOptions& options)
    : Optimizer(make_optimizer(std::make_unique<SgdRule>(options), groups, options)) {}

}  // namespace lockstep::optim
