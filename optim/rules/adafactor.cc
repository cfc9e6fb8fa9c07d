#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/optim/adafactor.h>
#include <lockstep/optim/step/optimizer_impl.h>

namespace lockstep::optim {
namespace {

using kernels::AdafactorSettings;

void check_rate(const std::optional<double>& lr, bool relative_step) {
  if (lr && relative_step)
    detail::fail("Adafactor: lr cannot be combined with relative_step; set .relative_step = false to use it");
  if (!lr && !relative_step) detail::fail("Adafactor: without relative_step it needs an lr, for every group");
}

detail::OptimizerSettings settings_of(const std::vector<ParamGroup>& groups, const AdafactorOptions& o) {
  for (const ParamGroup& group : groups) check_rate(group.lr ? group.lr : o.lr, o.relative_step);
  if (o.warmup_init && !o.relative_step)
    detail::fail("Adafactor: warmup_init needs relative_step; to warm up an lr, use a schedule");
  const kernels::Hyperparameters defaults{
      .rule = kernels::Rule::Adafactor,
      .lr = o.relative_step ? AdafactorSettings::kLargestRelativeStep : o.lr.value_or(0),
      .beta1 = o.beta1,
      .beta2 = o.decay_rate,
      .eps = o.eps[0],
      .weight_decay = o.weight_decay,
      .adafactor = {.least_scale = o.eps[1],
                    .clip_threshold = o.clip_threshold,
                    .scale_parameter = o.scale_parameter ? 1 : 0,
                    .rate = o.warmup_init     ? AdafactorSettings::Rate::RelativeWithWarmup
                            : o.relative_step ? AdafactorSettings::Rate::Relative
                                              : AdafactorSettings::Rate::Given}};
  return {"Adafactor", defaults, o.max_grad_norm, o.schedule, o.max_consecutive_skips};
}

}  // namespace

Adafactor::Adafactor(const std::vector<Tensor>& params, const AdafactorOptions& options)
    : Adafactor(std::vector{ParamGroup{.params = params}}, options) {}
Adafactor::Adafactor(const std::vector<ParamGroup>& groups, const AdafactorOptions& options)
    : Optimizer(std::make_unique<detail::OptimizerImpl>(settings_of(groups, options), groups)) {}

}  // namespace lockstep::optim
