#include <cmath>

#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/optim/step/optimizer_impl.h>

namespace lockstep::detail {

using kernels::Rule;

namespace {

bool is_adam(Rule rule) { return rule == Rule::Adam || rule == Rule::AdamW; }

void check_range(const char* op, const char* what, double value, double below = INFINITY) {
  if (value >= 0 && value < below) return;
  fail(op, ": ", what, " must be at least 0 and ", std::isinf(below) ? "finite" : concat("below ", below),
       ", got ", value);
}

void validate(const char* op, const optim::Schedule& schedule) {
  using optim::Decay;
  if (schedule.warmup_steps < 0)
    fail(op, ": the schedule's warmup_steps cannot be negative, got ", schedule.warmup_steps);
  const bool ends = schedule.decay == Decay::Linear || schedule.decay == Decay::Cosine;
  if (ends && schedule.total_steps <= schedule.warmup_steps) {
    fail(op, ": the schedule's total_steps must exceed its warmup_steps, got ", schedule.total_steps, " and ",
         schedule.warmup_steps);
  }
  if (schedule.decay == Decay::InverseSqrt && schedule.warmup_steps == 0)
    fail(op, ": an InverseSqrt schedule needs warmup_steps, which set its time scale");
  if (schedule.decay == Decay::Step && schedule.step_size < 1)
    fail(op, ": a Step schedule needs a step_size of at least 1, got ", schedule.step_size);
  check_range(op, "the schedule's gamma", schedule.gamma);
}

}  // namespace

void validate(const char* op, const kernels::Hyperparameters& group) {
  check_range(op, "lr", group.lr);
  check_range(op, "weight_decay", group.weight_decay);
  if (is_adam(group.rule)) {
    check_range(op, "betas[0]", group.beta1, 1);
    check_range(op, "betas[1]", group.beta2, 1);
    check_range(op, "eps", group.eps);
    return;
  }
  if (group.rule == Rule::Adafactor) {
    check_range(op, "beta1", group.beta1, 1);
    check_range(op, "eps[0]", group.eps);
    check_range(op, "eps[1]", group.adafactor.least_scale);
    if (!(group.beta2 <= 0) || std::isinf(group.beta2))
      fail(op, ": decay_rate must be finite and at most 0, such as -0.8, got ", group.beta2);
    if (!(group.adafactor.clip_threshold > 0))
      fail(op, ": clip_threshold must be positive, got ", group.adafactor.clip_threshold);
    return;
  }
  check_range(op, "momentum", group.beta1);
  check_range(op, "dampening", group.beta2);
  if (group.rule == Rule::Nesterov && (group.beta1 == 0 || group.beta2 != 0))
    fail(op, ": nesterov needs a momentum and no dampening");
}

void validate(const OptimizerSettings& settings) {
  validate(settings.name, settings.defaults);
  validate(settings.name, settings.schedule);
  if (!(settings.max_grad_norm > 0))
    fail(settings.name, ": max_grad_norm must be positive, got ", settings.max_grad_norm,
         "; leave it out for no clipping");
  if (settings.max_consecutive_skips < 1)
    fail(settings.name, ": max_consecutive_skips must be at least 1, got ", settings.max_consecutive_skips);
}

kernels::Hyperparameters resolve(const OptimizerSettings& settings, const optim::ParamGroup& group) {
  kernels::Hyperparameters result = settings.defaults;
  if (result.rule == Rule::Adafactor && (group.betas || group.eps || group.momentum))
    fail(settings.name, ": a group sets betas, eps or momentum; here it can set only lr and weight_decay");
  if (is_adam(result.rule) && group.momentum)
    fail(settings.name, ": a group sets momentum, which is SGD's; set betas");
  if (!is_adam(result.rule) && (group.betas || group.eps))
    fail(settings.name, ": a group sets betas or eps, which are Adam's; set momentum");
  result.lr = group.lr.value_or(result.lr);
  result.beta1 = group.betas ? (*group.betas)[0] : group.momentum.value_or(result.beta1);
  result.beta2 = group.betas ? (*group.betas)[1] : result.beta2;
  result.eps = group.eps.value_or(result.eps);
  result.weight_decay = group.weight_decay.value_or(result.weight_decay);
  validate(settings.name, result);
  return result;
}

}  // namespace lockstep::detail
