#include <algorithm>
#include <cmath>

#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/memory_format.h>

namespace lockstep::detail {

Tensor widened(const char* op, const Tensor& x) {
  check_floating(op, x);
  return x.to(kernels::compute_dtype(x.dtype()));
}

TensorOrScalar saturated(const char* op, const TensorOrScalar& value, DType dtype) {
  if (!is_floating_point(dtype)) {
    check_fits(op, value, dtype);
    return value;
  }
  const double largest = largest_finite(dtype);
  if (value.is_scalar())
    return std::isfinite(value.real()) && std::abs(value.real()) > largest
               ? std::copysign(largest, value.real())
               : value;
  const Tensor& x = value.tensor();
  if (is_floating_point(x.dtype()) ? largest_finite(x.dtype()) <= largest : dtype != DType::F16) return x;
  // Only the value is limited: the gradient passes as it would through a conversion.
  const Tensor given = x.detach();
  return record(op, where(isfinite(given), clamp(given, -largest, largest), given), {x}, {},
                [](GradContext& ctx) { ctx.give(0, ctx.grad()); });
}

Tensor div_or_zero(const Tensor& a, const Tensor& b) {
  const Tensor y = map<formula::DivOrZero>("div", {a, b});
  return record("div", y, {a, b}, {b, {y, kFor<1>}}, [](GradContext& ctx) {
    const Tensor share = div_or_zero(ctx.grad(), ctx.saved(0));
    ctx.give(0, share);
    if (ctx.needs(1)) ctx.give(1, -share * ctx.saved(1));
  });
}

Tensor gated(const Tensor& x, const Tensor& gate, double slope) {
  // The gate is an input so that a second derivative by it is zero instead of "unused".
  return record("relu", map<formula::Gate>("relu", {x, gate, slope}, x.dtype()), {x, gate}, {{gate, kFor<0>}},
                [slope](GradContext& ctx) {
                  if (ctx.needs(0)) ctx.give(0, gated(ctx.grad(), ctx.saved(0), slope));
                });
}

Tensor scaled_product(const Tensor& a, const Tensor& b, double factor, DType dtype) {
  const Shape shape = try_broadcast(a.shape(), b.shape()).value_or(Shape());
  const Tensor y = allocate("mul", shape, dtype, a.device(), format_among({a, b}, shape));
  map_into<formula::Product>("mul", y, {a, b, factor}, promote(a.dtype(), b.dtype()));
  return record("mul", y, {a, b}, {{b, kFor<0>}, {a, kFor<1>}}, [factor](GradContext& ctx) {
    for (const int i : {0, 1}) {
      if (!ctx.needs(i)) continue;
      const Tensor other = ctx.saved(i);
      ctx.give(i, scaled_product(ctx.grad(), other, factor, promote(ctx.grad().dtype(), other.dtype())));
    }
  });
}

}  // namespace lockstep::detail
