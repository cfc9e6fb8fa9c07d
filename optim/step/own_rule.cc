#include <algorithm>
#include <set>

#include <lockstep/core/elementwise.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/optim/step/optimizer_impl.h>
#include <lockstep/optim/step/own_rule.h>

namespace lockstep::detail {

OwnRule::OwnRule(const optim::Optimizer& owner, const std::string& rule_name,
                 const std::vector<std::string>& state, const optim::OptimizerOptions& o)
    : OwnRuleNames{rule_name, state},
      Rule(own_name.c_str(), {.rule = kernels::RuleKind::Own,
                              .lr = o.lr,
                              .weight_decay = o.weight_decay,
                              .adam = {o.betas[0], o.betas[1], o.eps},
                              .sgd = {.momentum = o.momentum}}),
      owner_(&owner),
      constants_(o.constants) {
  std::set<std::string> taken{"", "step", "name", "namesake", "group"};
  for (const std::string& key : state) {
    if (!taken.insert(key).second || key.find('.') != std::string::npos)
      fail(name, ": the state cannot be called '", key,
           "'; each name must be new, have no dot, and not be step, name, namesake or group");
  }
}

void OwnRule::resolve(const optim::ParamGroup& group, kernels::Hyperparameters& settings) const {
  auto& [beta1, beta2, eps] = settings.adam;
  if (group.betas) std::tie(beta1, beta2) = std::tuple_cat(*group.betas);
  eps = group.eps.value_or(eps);
  settings.sgd.momentum = group.momentum.value_or(settings.sgd.momentum);
  for (const double beta : {beta1, beta2}) check_setting(name, "betas", beta, 1);
  check_setting(name, "eps", eps);
  check_setting(name, "momentum", settings.sgd.momentum);
}

std::vector<double> OwnRule::own_settings(const kernels::Hyperparameters& settings) const {
  std::vector<double> all = constants_;
  all.insert(all.end(), {settings.adam.beta1, settings.adam.beta2, settings.adam.eps, settings.sgd.momentum});
  return all;
}

std::vector<ParameterState> OwnRule::state_for(const Shape& parameter,
                                               const kernels::Hyperparameters& /*settings*/) const {
  std::vector<ParameterState> state;
  state.reserve(state_names.size());
  for (const std::string& key : state_names) state.push_back({key.c_str(), parameter});
  return state;
}

void OwnRule::prepare(Device /*device*/, std::span<OptimizedParameter* const> parameters,
                      std::span<kernels::Slot> slots) {
  for (kernels::Slot& slot : slots) slot.copy = nullptr;  // autocast will cast the parameter anew
  parameters_ = parameters;
  slots_ = slots;
}

void OwnRule::attempt(Device device, const kernels::Participant& step, Undo& undo) const {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    kernels::Coefficients<double>& decided = step.coefficients[i];  // in the device's memory
    if (slots_[i].numel == 0 || (device.is_cpu() && !decided.active)) continue;
    const OptimizedParameter& parameter = *parameters_[i];
    const DType dtype = parameter.tensor.dtype();
    const auto scalar = [&](double& value) { return borrow(&value, {}, DType::F64, device).to(dtype); };
    const kernels::Hyperparameters& settings = impl_of(*owner_).settings_of(parameter);
    optim::ParamUpdate update{
        .param = parameter.tensor,
        .grad = parameter.leaf->gradient.values() * scalar(decided.grad_factor),
        .state = {},
        .lr = scalar(decided.step_size),
        .step = borrow(step.steps + slots_[i].parameter, {}, DType::I64, device).to(DType::F64),
        .betas = {settings.adam.beta1, settings.adam.beta2},
        .eps = settings.adam.eps,
        .momentum = settings.sgd.momentum,
        .weight_decay = settings.weight_decay};
    const size_t first = undo.size();
    undo.emplace_back(parameter.tensor, parameter.tensor.clone());
    for (const ParameterState& state : parameter.state)
      undo.emplace_back(update.state[state.name] = state.value, state.value.clone());
    const uint64_t writes = version(parameter.tensor);
    owner_->update(update);
    version(parameter.tensor) =
        writes;  // the step counts as one write, by which the ranks tell it from others
    if (device.is_cpu()) continue;
    const Tensor is_active = borrow(&decided.active, {}, DType::Bool, device).to(dtype);
    for (const auto& [now, before] : std::span(undo).subspan(first))
      map_into<formula::Where>("step", now, {is_active, now, before}, dtype);
  }
}

}  // namespace lockstep::detail
