#include <cmath>

#include <lockstep/core/autograd/sum.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/tensor/checks.h>

namespace lockstep {

using namespace detail;
using kernels::compute_dtype;
using Op = kernels::Reduce::Op;

namespace {

Tensor extreme(const char* op, Op kind, const Tensor& x, const Dims& dims, bool keepdim) {
  const Axes axes(op, x.shape(), dims);
  const Tensor y = reduce(op, kind, x, axes, keepdim, x.dtype());
  return record(op, y, {x}, {x, y}, [dims, kept = axes.result_shape(true)](GradContext& ctx) {
    const Tensor chosen = ctx.saved(0) == ctx.saved(1).reshape(kept);
    ctx.give(0, widened("backward", ctx.grad()).reshape(kept) / chosen.sum(dims, true) * chosen);
  });
}

Tensor position_of(const char* op, Op kind, const Tensor& x, std::optional<int> dim, bool keepdim) {
  return reduce(op, kind, x, Axes(op, x.shape(), dim ? Dims(*dim) : Dims()), keepdim, DType::I64);
}

/// sqrt(sum(x^2) / divisor), in the compute type.
Tensor euclidean_norm(const char* op, const Tensor& x, const Axes& axes, bool keepdim, double divisor = 1) {
  const Tensor y = reduce(op, Op::SumOfSquares, x, axes, keepdim, compute_dtype(x.dtype()), divisor, true);
  return record(op, y, {x}, {x, y}, [kept = axes.result_shape(true), divisor](GradContext& ctx) {
    // x / y comes first, since it stays near 1 whatever the size of x.
    const Tensor direction = div_or_zero(ctx.saved(0), ctx.saved(1).reshape(kept));
    ctx.give(0, scaled_product(direction, ctx.grad().reshape(kept), 1 / divisor, direction.dtype()));
  });
}

/// x^p for x >= 0, with a gradient of 0 rather than infinity at 0.
Tensor power_of_magnitude(const Tensor& x, double p) {
  const Tensor zero = x == 0;
  return where(zero, 0, pow(where(zero, 1, x), p));
}

struct Deviations {
  Deviations(const char* op, const Tensor& x, const Dims& dims, int64_t correction)
      : axes(op, x.shape(), dims),
        freedom(std::max(0.0, static_cast<double>(axes.count()) - static_cast<double>(correction))),
        values(widened(op, x)) {
    // The second round takes out what rounding the mean has left, so that equal values deviate by exactly 0.
    for (int round = 0; round < 2; ++round) values = values - values.mean(dims, true);
  }

  Axes axes;
  double freedom;
  Tensor values;
};

}  // namespace

Tensor Tensor::sum(const Dims& dims, bool keepdim) const {
  return scaled_sum("sum", *this, Axes("sum", shape(), dims), keepdim,
                    is_floating_point(dtype()) ? autocast_wide(dtype()) : DType::I64, 1);
}

Tensor Tensor::mean(const Dims& dims, bool keepdim) const {
  check_floating("mean", *this);
  const Axes axes("mean", shape(), dims);
  return scaled_sum("mean", *this, axes, keepdim, autocast_wide(dtype()), static_cast<double>(axes.count()));
}

Tensor Tensor::var(const Dims& dims, int64_t correction, bool keepdim) const {
  const Deviations d("var", *this, dims, correction);
  const Tensor y =
      reduce("var", Op::SumOfSquares, d.values, d.axes, keepdim, autocast_wide(dtype()), d.freedom);
  return record("var", y, {d.values}, {d.values},
                [kept = d.axes.result_shape(true), factor = 2 / d.freedom](GradContext& ctx) {
                  const Tensor x = ctx.saved(0);
                  ctx.give(0, scaled_product(ctx.grad().reshape(kept), x, factor, x.dtype()));
                });
}

Tensor Tensor::std(const Dims& dims, int64_t correction, bool keepdim) const {
  const Deviations d("std", *this, dims, correction);
  return euclidean_norm("std", d.values, d.axes, keepdim, d.freedom).to(autocast_wide(dtype()));
}

Tensor Tensor::norm(double p, const Dims& dims, bool keepdim) const {
  check_floating("norm", *this);
  if (!(p > 0)) fail("norm: p must be positive or infinity, got ", p);
  const Axes axes("norm", shape(), dims);
  const DType result = autocast_wide(dtype());
  if (p == 2 || numel() == 0) return euclidean_norm("norm", *this, axes, keepdim).to(result);
  const Tensor magnitude = abs(widened("norm", *this));
  if (p == 1) return magnitude.sum(dims, keepdim).to(result);
  if (std::isinf(p)) return magnitude.amax(dims, keepdim).to(result);
  if (p < 1) return power_of_magnitude(power_of_magnitude(magnitude, p).sum(dims, keepdim), 1 / p).to(result);
  // In units of the largest element, no power overflows and not all of them underflow.
  const Tensor largest = magnitude.detach().amax(dims, true);
  const Tensor unit = where(isfinite(largest) & (largest > 0), largest, 1);
  const Tensor total = power_of_magnitude(magnitude / unit, p).sum(dims, true);
  return (power_of_magnitude(total, 1 / p) * unit).view(axes.result_shape(keepdim)).to(result);
}

Tensor Tensor::logsumexp(const Dims& dims, bool keepdim) const {
  const Axes axes("logsumexp", shape(), dims);
  const Tensor x = widened("logsumexp", *this);
  if (numel() == 0) return log(x.sum(dims, keepdim)).to(autocast_wide(dtype()));
  const Tensor largest = x.detach().amax(dims, true);
  const Tensor shift = where(isfinite(largest), largest, 0);
  return (log(exp(x - shift).sum(dims, true)) + shift)
      .view(axes.result_shape(keepdim))
      .to(autocast_wide(dtype()));
}

Tensor Tensor::amax(const Dims& dims, bool keepdim) const {
  return extreme("amax", Op::Max, *this, dims, keepdim);
}
Tensor Tensor::amin(const Dims& dims, bool keepdim) const {
  return extreme("amin", Op::Min, *this, dims, keepdim);
}
Tensor Tensor::argmax(std::optional<int> dim, bool keepdim) const {
  return position_of("argmax", Op::ArgMax, *this, dim, keepdim);
}
Tensor Tensor::argmin(std::optional<int> dim, bool keepdim) const {
  return position_of("argmin", Op::ArgMin, *this, dim, keepdim);
}

Tensor Tensor::any(const Dims& dims, bool keepdim) const {
  return reduce("any", Op::Sum, to(DType::Bool), Axes("any", shape(), dims), keepdim, DType::Bool);
}

Tensor Tensor::all(const Dims& dims, bool keepdim) const {
  return ~reduce("all", Op::Sum, *this == 0, Axes("all", shape(), dims), keepdim, DType::Bool);
}

}  // namespace lockstep
