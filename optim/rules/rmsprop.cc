#include <algorithm>

#include <lockstep/core/elementwise.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/optim/rmsprop.h>

namespace lockstep::optim {
namespace {

std::vector<std::string> rmsprop_state(const std::vector<ParamGroup>& groups, const RMSpropOptions& o) {
  detail::check_probability("RMSprop", "alpha", o.alpha);
  if (std::ranges::any_of(groups, [](const ParamGroup& group) { return group.betas.has_value(); }))
    detail::fail("RMSprop: a group sets betas, which are Adam's");
  std::vector<std::string> names{"square_avg"};
  if (o.centered) names.emplace_back("grad_avg");
  if (std::ranges::any_of(groups,
                          [&](const ParamGroup& group) { return group.momentum.value_or(o.momentum) > 0; }))
    names.emplace_back("momentum_buffer");
  return names;
}

}  // namespace

RMSprop::RMSprop(const std::vector<Tensor>& params, const RMSpropOptions& options)
    : RMSprop(std::vector{ParamGroup{.params = params}}, options) {}

RMSprop::RMSprop(const std::vector<ParamGroup>& groups, const RMSpropOptions& o)
    : Optimizer("RMSprop", rmsprop_state(groups, o), groups,
                {.lr = o.lr,
                 .eps = o.eps,
                 .momentum = o.momentum,
                 .weight_decay = o.weight_decay,
                 .max_grad_norm = o.max_grad_norm,
                 .schedule = o.schedule,
                 .max_consecutive_skips = o.max_consecutive_skips,
                 .constants = {o.alpha, o.centered ? 1.0 : 0.0}}),
      options_(o) {}

void RMSprop::update(const ParamUpdate& step) const {
  const Tensor g = step.weight_decay == 0 ? step.grad : step.grad.add_(step.weight_decay * step.param);
  const auto averaged = [&](const char* name, const Tensor& term) {
    const Tensor& average = step.state.at(name);
    return average.copy_(lerp(average, term, 1 - options_.alpha));
  };
  // A square that overflows would stop this weight for good.
  Tensor variance = averaged("square_avg", square(g).clamp_({}, detail::largest_finite(g.dtype())));
  if (options_.centered) variance = (variance - square(averaged("grad_avg", g))).clamp_(0, {});
  const Tensor direction = g.div_(sqrt(variance).add_(step.eps));
  step.param.sub_(step.lr * (step.momentum > 0
                                 ? step.state.at("momentum_buffer").mul_(step.momentum).add_(direction)
                                 : direction));
}

}  // namespace lockstep::optim
