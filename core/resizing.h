#pragma once

#include <lockstep/core/size2d.h>
#include <lockstep/core/tensor.h>

namespace lockstep {

/// x is [N, C, H, W] or [C, H, W]. Output i of n averages the inputs from floor(i * H / n) up to ceil((i + 1)
/// * H / n).
Tensor adaptive_avg_pool2d(const Tensor& x, Size2d output_size);

enum class InterpolateMode { Nearest, Bilinear };

/// One of `size` and `scale_factor` is needed.
struct InterpolateOptions {
  std::optional<Size2d> size = {};
  std::optional<double> scale_factor = {};
  InterpolateMode mode = InterpolateMode::Nearest;
  /// For `Bilinear`: aligns the centres of the corner pixels, and not their outer edges.
  bool align_corners = false;
};

/// Resizes x[N, C, H, W], without antialiasing. `Nearest` takes any dtype, and also x[N, C, L].
Tensor interpolate(const Tensor& x, const InterpolateOptions& options);

}  // namespace lockstep
