#pragma once

// A `GradScaler`'s state. Gradients point to it, which is how a step adjusts it.
//
// The invariant: the scale that users see changes only where all ranks decide together. But a rank can meet
// an overflow alone, in a plain `grad` or in gradients that it drops without a step. It then halves the scale
// that it works with, and goes on showing the `agreed` one. At the next sync backward or step, all ranks take
// the lowest.
//
//   both ranks have 1024                      rank 0 works with 1024, rank 1 with 1024; both show 1024
//   `grad` overflows on rank 1                rank 0 works with 1024, rank 1 with 512;  both show 1024
//   a step                                    both work with 512, and show it

#include <memory>
#include <optional>

#include <lockstep/core/detail/lifeline.h>
#include <lockstep/core/tensor.h>
#include <lockstep/kernels/calls/update.h>

namespace lockstep::detail {

class LossScale {
 public:
  struct Values {
    Tensor scale;     ///< f32
    Tensor counters;  ///< a `kernels::ScaleCounters`

    Values clone() const { return {scale.clone(), counters.clone()}; }
  };

  LossScale(double initial, int64_t interval);

  const Values& shown() const { return agreed ? *agreed : own; }
  void move_to(Device device);

  /// What a kernel needs to adjust `own`.
  kernels::ScaleUpdate update() const;
  /// After a step's kernel has done so.
  void note_step();

  /// For a gradient that no step is going to see: halves the scale if it is not finite, at most once per
  /// backward. If the user has `applied` it by hand, it counts towards the next doubling as a step would.
  void settle_without_step(const Tensor& gradient, bool applied);
  /// Halves the scale unless `finite`, a bool scalar, holds.
  void halve_unless(const Tensor& finite);

  Values own;                    ///< what this rank's passes use
  std::optional<Values> agreed;  ///< set while this rank has changed `own` without the others
  bool needs_agreement = true;   ///< whether `own` may differ between the ranks
  bool new_backward = false;     ///< whether a backward has used it since it was last adjusted
  int64_t steps = 0;             ///< changes with each step that adjusts it
  const int64_t growth_interval;
  const uint64_t number;  ///< grows with each one made, so that all ranks list several in one order
  HookOwner hook_owner;

 private:
  void begin_own_change();
};

/// The one that this thread made or used last. A rank that has run no backward for a step adjusts this one.
inline thread_local std::weak_ptr<LossScale> latest_loss_scale;

}  // namespace lockstep::detail
