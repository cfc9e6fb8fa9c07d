#pragma once

#include <lockstep/core/detail/lifeline.h>
#include <lockstep/core/tensor.h>

namespace lockstep::detail {

/// A `GradScaler`'s state. Gradients point to it, which is how a step adjusts it.
class LossScale {
 public:
  void move_to(Device device) {
    scale = scale.to(device);
    counters = counters.to(device);
  }

  Tensor scale;     ///< f32
  Tensor counters;  ///< a `kernels::ScaleCounters`
  int64_t growth_interval = 0;
  bool new_backward = false;  ///< whether a backward has used it since its last step
  HookOwner hook_owner;
};

}  // namespace lockstep::detail
