#pragma once

#include <vector>

namespace lockstep::detail {

/// Regression on the unit cube with a Matérn 5/2 kernel. Each dimension's length scale and the noise are
/// fitted to the data.
class GaussianProcess {
 public:
  using Point = std::vector<double>;

  /// Along a dimension that is not `ordered`, two coordinates are either equal or equally far apart.
  GaussianProcess(std::vector<Point> points, std::vector<double> values, std::vector<bool> ordered);

  /// By how much the value at `point` is expected to fall below the lowest so far, in standard deviations of
  /// the values.
  double expected_improvement(const Point& point) const;

 private:
  double kernel(const Point& a, const Point& b) const;
  /// Factors the covariance under the current scales, and returns the log of their posterior density.
  double fit();
  /// Replaces `x` by the solution of `factor_` times it equals `x`.
  void solve(std::vector<double>& x) const;

  std::vector<Point> points_;
  std::vector<double> values_;
  std::vector<bool> ordered_;
  /// A length for each dimension, and last the noise's share of the variance.
  std::vector<double> scales_;
  /// The covariance's lower Cholesky factor, row by row.
  std::vector<std::vector<double>> factor_;
  /// `values_` less `mean_`, solved.
  std::vector<double> whitened_;
  double mean_ = 0;
  double variance_ = 1;
  double lowest_ = 0;
};

}  // namespace lockstep::detail
