#pragma once

#include <cstdint>

namespace lockstep::optim {

/// What the learning rate does after warm-up. With t applied steps and w warm-up steps, it is multiplied by:
enum class Decay : int64_t {
  Constant,     ///< 1
  Linear,       ///< 1 at t = w, falling to 0 at `total_steps`
  Cosine,       ///< half a cosine wave between the same two points
  InverseSqrt,  ///< sqrt(w / t)
  Step,         ///< gamma ^ floor((t - w) / step_size)
  /// Half a cosine wave over `step_size` steps, again and again, each time `t_mult` times as long.
  CosineWarmRestarts,
  /// PyTorch's `OneCycleLR` with the learning rate as `max_lr`. It has its own warm-up, and leaves momentum
  /// alone.
  OneCycle,
};

/// A learning-rate schedule. It is evaluated on the device from the number of applied steps, so there
/// is nothing to call, and a skipped step does not advance it.
struct Schedule {
  Decay decay = Decay::Constant;
  int64_t warmup_steps = 0;  ///< the rate is multiplied by t / warmup_steps until then
  int64_t total_steps = 0;   ///< for Linear, Cosine and OneCycle
  int64_t step_size = 0;     ///< for Step and CosineWarmRestarts
  double gamma = 0.1;        ///< for Step
  /// The floor, as a share of the learning rate. Linear and the cosines end there instead of at 0;
  /// InverseSqrt and Step stop there.
  double min_lr_rate = 0;
  int64_t t_mult = 1;  ///< for CosineWarmRestarts
  // For OneCycle: the share of the steps that rises, the peak over the first rate, and that over the last.
  double pct_start = 0.3;
  double div_factor = 25;
  double final_div_factor = 1e4;
};

}  // namespace lockstep::optim
