#include <bit>
#include <cmath>
#include <cstdint>

#include <lockstep/training/sweep/beta.h>

namespace lockstep::detail {
namespace {

/// The continued fraction x^a (1-x)^b / (a B(a, b)) / (1 + d1 / (1 + d2 / ...)), by Lentz's method. Below
/// the distribution's mean it needs about sqrt(max(a, b)) terms.
double beta_lower_tail(double x, double a, double b) {
  const auto nonzero = [](double value) { return value == 0 ? 1e-300 : value; };
  double fraction = 1;
  double numerator_ratio = 1;
  double denominator_ratio = 0;
  for (int term = 1; term < 20000; ++term) {
    const double m = std::floor(term / 2.0);
    const double d = x * (term % 2 == 0 ? m * (b - m) : -(a + m) * (a + b + m)) / (a + term - 1) / (a + term);
    numerator_ratio = nonzero(1 + d / numerator_ratio);
    denominator_ratio = 1 / nonzero(1 + d * denominator_ratio);
    const double change = numerator_ratio * denominator_ratio;
    fraction *= change;
    if (term % 2 == 1 && std::abs(change - 1) < 1e-15) break;
  }
  const double log_beta = std::lgamma(a) + std::lgamma(b) - std::lgamma(a + b);
  return std::exp(a * std::log(x) + b * std::log1p(-x) - log_beta) / a / fraction;
}

}  // namespace

double beta_cdf(double x, double a, double b) {
  if (x <= 0 || x >= 1) return x <= 0 ? 0 : 1;
  return x < (a + 1) / (a + b + 2) ? beta_lower_tail(x, a, b) : 1 - beta_lower_tail(1 - x, b, a);
}

double beta_quantile(double u, double a, double b) {
  // Positive doubles are ordered as their bits are. Bisecting those finds 1e-200 as precisely as 0.5.
  uint64_t low = 0;
  auto high = std::bit_cast<uint64_t>(1.0);
  while (high - low > 1) {
    const uint64_t middle = low + (high - low) / 2;
    (beta_cdf(std::bit_cast<double>(middle), a, b) < u ? low : high) = middle;
  }
  return std::bit_cast<double>(high);
}

}  // namespace lockstep::detail
