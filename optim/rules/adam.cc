#include <lockstep/optim/adam.h>
#include <lockstep/optim/step/optimizer_impl.h>

namespace lockstep::optim {
namespace {

using namespace detail;
using kernels::Hyperparameters;
using kernels::RuleKind;

/// Adam and AdamW, which differ only in where the weight decay enters.
class AdamRule final : public Rule {
 public:
  template <class Options>
  AdamRule(const char* rule_name, RuleKind kind, const Options& o)
      : Rule(rule_name, {.rule = kind,
                         .lr = o.lr,
                         .weight_decay = o.weight_decay,
                         .adam = {o.betas[0], o.betas[1], o.eps}}) {}

  void resolve(const ParamGroup& group, Hyperparameters& settings) const override {
    if (group.momentum) fail(name, ": a group sets momentum, which is SGD's; set betas");
    auto& [beta1, beta2, eps] = settings.adam;
    beta1 = group.betas ? (*group.betas)[0] : beta1;
    beta2 = group.betas ? (*group.betas)[1] : beta2;
    eps = group.eps.value_or(eps);
    check_setting(name, "betas[0]", beta1, 1);
    check_setting(name, "betas[1]", beta2, 1);
    check_setting(name, "eps", eps);
  }

  std::vector<double> own_settings(const Hyperparameters& settings) const override {
    return {settings.adam.beta1, settings.adam.beta2, settings.adam.eps};
  }

  std::vector<ParameterState> state_for(const Shape& parameter,
                                        const Hyperparameters& /*settings*/) const override {
    return {{"exp_avg", parameter}, {"exp_avg_sq", parameter}};
  }
};

}  // namespace

Adam::Adam(const std::vector<Tensor>& params, const AdamOptions& options)
    : Adam(std::vector{ParamGroup{.params = params}}, options) {}
Adam::Adam(const std::vector<ParamGroup>& groups, const AdamOptions& options)
    : Optimizer(
          make_optimizer(std::make_unique<AdamRule>("Adam", RuleKind::Adam, options), groups, options)) {}

AdamW::AdamW(const std::vector<Tensor>& params, const AdamWOptions& options)
    : AdamW(std::vector{ParamGroup{.params = params}}, options) {}
AdamW::AdamW(const std::vector<ParamGroup>& groups, const AdamWOptions& options)
    : Optimizer(
          make_optimizer(std::make_unique<AdamRule>("AdamW", RuleKind::AdamW, options), groups, options)) {}

}  // namespace lockstep::optim
