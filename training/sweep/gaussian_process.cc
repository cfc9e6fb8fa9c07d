#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include <lockstep/training/sweep/gaussian_process.h>

namespace lockstep::detail {
namespace {

// The medians of log-normal priors, which keep a few points from fitting absurd scales.
constexpr double kTypicalLength = 0.4;
constexpr double kTypicalNoise = 1e-3;

double dot(const std::vector<double>& a, const std::vector<double>& b, size_t size) {
  return std::inner_product(a.data(), a.data() + size, b.data(), 0.0);
}

double typical_length(size_t dimensions) {
  return kTypicalLength * std::sqrt(static_cast<double>(dimensions));
}

void standardize(std::vector<double>& values) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  for (double& value : values) value -= mean;
  const double deviation = std::sqrt(dot(values, values, values.size()) / count);
  for (double& value : values) value = deviation > 0 ? value / deviation : 0;
}

}  // namespace

GaussianProcess::GaussianProcess(std::vector<Point> points, std::vector<double> values,
                                 std::vector<bool> ordered)
    : points_(std::move(points)),
      values_(std::move(values)),
      ordered_(std::move(ordered)),
      scales_(ordered_.size(), typical_length(ordered_.size())) {
  standardize(values_);
  lowest_ = std::ranges::min(values_);
  scales_.push_back(kTypicalNoise);
  // A search along one scale at a time: it needs no gradient, and rough scales are good enough.
  double best = fit();
  for (const double step : {3.0, 2.0, 1.4}) {
    for (double& scale : scales_) {
      const double start = scale;
      const double factor = &scale == &scales_.back() ? step * step * step : step;
      double chosen = start;
      for (const double tried : {start * factor, start / factor}) {
        scale = tried;
        if (const double density = fit(); density > best) {
          best = density;
          chosen = tried;
          break;
        }
      }
      scale = chosen;
    }
  }
  fit();
}

double GaussianProcess::kernel(const Point& a, const Point& b) const {
  double squares = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    const double distance = (ordered_[i] || a[i] == b[i] ? a[i] - b[i] : 0.5) / scales_[i];
    squares += distance * distance;
  }
  const double r = std::sqrt(5 * squares);
  return (1 + r + r * r / 3) * std::exp(-r);
}

void GaussianProcess::solve(std::vector<double>& x) const {
  for (size_t i = 0; i < x.size(); ++i) x[i] = (x[i] - dot(factor_[i], x, i)) / factor_[i][i];
}

double GaussianProcess::fit() {
  const size_t n = points_.size();
  double density = 0;
  factor_.resize(n);
  for (size_t i = 0; i < n; ++i) {
    std::vector<double>& row = factor_[i];
    row.resize(i);
    for (size_t j = 0; j < i; ++j) row[j] = kernel(points_[i], points_[j]);
    solve(row);
    // The noise keeps the pivot positive, even for equal points.
    row.push_back(std::sqrt(std::max(1 - dot(row, row, i), 0.0) + scales_.back()));
    density -= std::log(row.back());
  }
  // The likeliest mean and variance have closed forms. Unlike the plain mean, this one is not drawn towards
  // the good region, where points crowd.
  std::vector<double> ones(n, 1.0);
  whitened_ = values_;
  solve(ones);
  solve(whitened_);
  mean_ = dot(ones, whitened_, n) / dot(ones, ones, n);
  for (size_t i = 0; i < n; ++i) whitened_[i] -= mean_ * ones[i];
  variance_ = std::max(dot(whitened_, whitened_, n) / static_cast<double>(n), 1e-12);
  density -= static_cast<double>(n) / 2 * std::log(variance_);
  for (size_t i = 0; i < ordered_.size(); ++i)
    density -= std::pow(std::log(scales_[i] / typical_length(ordered_.size())), 2) / 2;
  return density - std::pow(std::log(scales_.back() / kTypicalNoise) / 3, 2) / 2;
}

double GaussianProcess::expected_improvement(const Point& point) const {
  const size_t n = points_.size();
  std::vector<double> covariance(n);
  for (size_t i = 0; i < n; ++i) covariance[i] = kernel(point, points_[i]);
  solve(covariance);
  const double gain = lowest_ - mean_ - dot(covariance, whitened_, n);
  const double deviation = std::sqrt(variance_ * std::max(1 - dot(covariance, covariance, n), 1e-12));
  const double z = gain / deviation;
  return gain * std::erfc(-z / std::numbers::sqrt2) / 2 +
         deviation * std::exp(-z * z / 2) / std::sqrt(2 * std::numbers::pi);
}

}  // namespace lockstep::detail
