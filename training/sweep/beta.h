#pragma once

namespace lockstep::detail {

/// The shapes `a` and `b` for which these are accurate.
inline constexpr double kMinBetaShape = 1e-6;
inline constexpr double kMaxBetaShape = 1e6;

/// The beta distribution's distribution function, and its inverse.
double beta_cdf(double x, double a, double b);
double beta_quantile(double u, double a, double b);

}  // namespace lockstep::detail
