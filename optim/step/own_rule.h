#pragma once

#include <lockstep/optim/step/rule.h>

namespace lockstep::detail {

/// A base, so that it is there before `Rule` points into it.
struct OwnRuleNames {
  std::string own_name;
  std::vector<std::string> state_names;
};

/// The rule of an optimizer that overrides `update`. That writes in place whether or not the step is skipped,
/// which only the device knows. So the old values are copied first, and the device chooses between the two.
class OwnRule final : private OwnRuleNames, public Rule {
 public:
  OwnRule(const optim::Optimizer& owner, const std::string& rule_name, const std::vector<std::string>& state,
          const optim::OptimizerOptions& options);

  void resolve(const optim::ParamGroup& group, kernels::Hyperparameters& settings) const override;
  std::vector<double> own_settings(const kernels::Hyperparameters& settings) const override;
  std::vector<ParameterState> state_for(const Shape& parameter,
                                        const kernels::Hyperparameters& settings) const override;
  bool is_elementwise() const override { return false; }
  void prepare(Device device, std::span<OptimizedParameter* const> parameters,
               std::span<kernels::Slot> slots) override;
  void apply(Device /*device*/, const kernels::Participant& /*step*/) const override {}
  bool may_throw() const override { return true; }
  void attempt(Device device, const kernels::Participant& step, Undo& undo) const override;
  void moved_to(const optim::Optimizer& owner) override { owner_ = &owner; }

 private:
  const optim::Optimizer* owner_;
  std::vector<double> constants_;
  // Of the step at hand.
  std::span<OptimizedParameter* const> parameters_;
  std::span<const kernels::Slot> slots_;
};

}  // namespace lockstep::detail
