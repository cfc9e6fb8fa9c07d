#include <algorithm>
#include <iostream>

#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/calls/settle.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/optim/step/optimizer_impl.h>
#include <lockstep/optim/step/own_rule.h>
#include <lockstep/optim/step/state_names.h>

lockstep::detail::OptimizerImpl& lockstep::detail::impl_of(const optim::Optimizer& optimizer) {
  return optimizer.impl();
}

namespace lockstep::optim {

using detail::OptimizerImpl;

Optimizer::Optimizer(std::unique_ptr<OptimizerImpl> impl) : impl_(std::move(impl)) {}
Optimizer::Optimizer(const std::string& name, const std::vector<std::string>& state,
                     const std::vector<ParamGroup>& groups, const OptimizerOptions& options)
    : impl_(detail::make_optimizer(std::make_unique<detail::OwnRule>(*this, name, state, options), groups,
                                   options)) {}

Optimizer::Optimizer(Optimizer&& other) noexcept { *this = std::move(other); }

Optimizer& Optimizer::operator=(Optimizer&& other) noexcept {
  impl_ = std::move(other.impl_);
  if (impl_) impl_->rule().moved_to(*this);
  return *this;
}

void Optimizer::update(const ParamUpdate& /*step*/) const {
  detail::fail(impl().rule().name, ": an optimizer of your own must override update()");
}

Optimizer::~Optimizer() = default;

OptimizerImpl& Optimizer::impl() const {
  if (!impl_) detail::fail("Optimizer: this optimizer was moved from");
  return *impl_;
}

StepResult step(const std::vector<std::reference_wrapper<Optimizer>>& optimizers) {
  if (optimizers.empty()) detail::fail("step: the list of optimizers is empty");
  std::vector<OptimizerImpl*> impls;
  for (const Optimizer& optimizer : optimizers) {
    if (std::ranges::find(impls, &detail::impl_of(optimizer)) != impls.end())
      detail::fail("step: an optimizer is listed twice");
    impls.push_back(&detail::impl_of(optimizer));
  }
  return OptimizerImpl::step(impls);
}

StepResult Optimizer::step() { return OptimizerImpl::step(std::array{&impl()}); }
void Optimizer::zero_grad() { impl().zero_grad(); }

double Optimizer::lr(size_t group) const { return impl().group("lr", group).lr; }

void Optimizer::set_lr(double lr, std::optional<size_t> group) {
  impl().group("set_lr", group.value_or(0));  // refuses one that does not exist
  if (const char* reason = impl().rule().why_lr_is_fixed()) detail::fail("set_lr: ", reason);
  detail::check_setting("set_lr", "lr", lr);
  for (size_t g = 0; g < impl().group_count(); ++g) {
    if (!group || g == *group) impl().group("set_lr", g).lr = lr;
  }
}

double Optimizer::scheduled_lr(size_t group) const {
  const kernels::Hyperparameters& settings = impl().group("scheduled_lr", group);
  const int64_t applied = applied_steps();
  return kernels::base_rate(settings, applied + 1) * kernels::schedule_factor(impl().schedule(), applied);
}
int64_t Optimizer::applied_steps() const { return impl().read_status("applied_steps").applied; }
int64_t Optimizer::skipped_steps() const { return impl().read_status("skipped_steps").skipped; }
StateDict Optimizer::state_dict() const {
  StateDict state = impl().shared_state([](const Shape& /*shape*/, DType /*dtype*/, const auto& gather) {
    return gather("state_dict of a sharded optimizer, which is collective, as is Accelerator::save_state")
        .to(Device::cpu());
  });
  for (auto& [key, value] : state) value = value.clone();
  detail::add_names(state, impl());
  return state;
}
void Optimizer::load_state_dict(const StateDict& state) {
  const std::vector<double> before = impl().rates();
  impl().load_state_dict(detail::match_by_name(state, impl()));
  if (const auto changes = detail::replaced_rates(before, impl()); !changes.empty())
    std::cerr << "lockstep: load_state_dict overrode the optimizer's settings: " +
                     detail::list_names(changes) + '\n';
}

}  // namespace lockstep::optim
