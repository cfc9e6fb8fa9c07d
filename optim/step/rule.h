#pragma once

// What tells one optimizer from another: its settings, the state that it keeps for each parameter, and the
// update itself. Everything else belongs to the step (step.cc) and is the same for all: reducing over ranks,
// clipping, skipping, loss scales, schedules, capture, and saving and loading the state.
//
// A rule in ordinary ops needs only the public `Optimizer::update`, as in optim/rules/rmsprop.cc. A fused one
// is a class in optim/rules/ and an `Optimizer` whose constructor passes it on; sgd.cc is the shortest. It
// also needs a `RuleKind`, and that kind's case in `rule_coefficients` (kernels/calls/settle.h).

#include <cmath>

#include <lockstep/core/autograd/leaf.h>
#include <lockstep/kernels/calls/update.h>
#include <lockstep/kernels/runtime/dispatch.h>
#include <lockstep/optim/optimizer.h>

namespace lockstep::detail {

/// A tensor that a rule keeps for one parameter, such as a moment. It starts as zeros, in the parameter's
/// dtype.
struct ParameterState {
  const char* name;  ///< in the state dict
  Shape shape;
  /// Made when the parameter first has a gradient. If it is sharded, only this rank's piece.
  Tensor value = {};
  Sharding sharding = {};
};

struct OptimizedParameter {
  Tensor tensor;
  Leaf* leaf = nullptr;
  int16_t group = 0;
  std::vector<ParameterState> state = {};
};

/// Tensors that have been written, each with a copy of its old values.
using Undo = std::vector<std::pair<Tensor, Tensor>>;

class Rule {
 public:
  /// `name` starts the errors.
  Rule(const char* rule_name, const kernels::Hyperparameters& group_defaults)
      : name(rule_name), defaults(group_defaults) {}
  virtual ~Rule() = default;

  /// Puts what `group` sets besides `lr` and `weight_decay` into `settings`, and refuses what is out of
  /// range.
  virtual void resolve(const optim::ParamGroup& group, kernels::Hyperparameters& settings) const = 0;
  /// Those same settings, which the ranks compare.
  virtual std::vector<double> own_settings(const kernels::Hyperparameters& settings) const = 0;
  virtual std::vector<ParameterState> state_for(const Shape& parameter,
                                                const kernels::Hyperparameters& settings) const = 0;
  /// Null, or for a rule that derives its learning rate, the error for an attempt to set it.
  virtual const char* why_lr_is_fixed() const { return nullptr; }
  /// Whether an element's update depends on no other, so that a sharded optimizer may cut tensors into
  /// pieces. Otherwise one rank gets all of a parameter, and its slot is empty on the others.
  virtual bool is_elementwise() const { return true; }

  /// Before a step: gets all the memory that `apply` will need. `slots` has a row for each of `parameters`,
  /// in which it may note their state. By default the first two tensors of that become the two moments.
  virtual void prepare(Device /*device*/, std::span<OptimizedParameter* const> parameters,
                       std::span<kernels::Slot> slots) {
    for (size_t i = 0; i < slots.size(); ++i) {
      const std::vector<ParameterState>& state = parameters[i]->state;
      if (!state.empty()) slots[i].first_moment = data(state[0].value);
      if (state.size() > 1) slots[i].second_moment = data(state[1].value);
    }
  }
  /// Queues the update. The default kernel does SGD for a slot with at most one moment, and Adam for one with
  /// two. Any other has to leave a slot alone unless its coefficients are `active`, which only the device
  /// knows; multiply the gradient by their `grad_factor`; and write `Slot::copy` with the weight.
  virtual void apply(Device device, const kernels::Participant& step) const {
    kernels::dispatch("step", device, kernels::ApplyUpdate{step.table, step.coefficients});
  }

  /// Whether it updates in `attempt`, which may throw, and not in `apply`, which cannot.
  virtual bool may_throw() const { return false; }
  virtual void attempt(Device /*device*/, const kernels::Participant& /*step*/, Undo& /*undo*/) const {}
  virtual void moved_to(const optim::Optimizer& /*owner*/) {}

  const char* const name;
  const kernels::Hyperparameters defaults;
};

/// Refuses a setting that is negative, not finite, or not below `below`.
inline void check_setting(const char* op, const char* what, double value, double below = INFINITY) {
  if (value >= 0 && value < below) return;
  fail(op, ": ", what, " must be at least 0 and ", std::isinf(below) ? "finite" : concat("below ", below),
       ", got ", value);
}

}  // namespace lockstep::detail
