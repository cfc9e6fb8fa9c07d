#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/tensor/checks.h>

namespace lockstep::detail {

Tensor widened(const char* op, const Tensor& x) {
  check_floating(op, x);
  return x.to(kernels::compute_dtype(x.dtype()));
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
  const Tensor y = allocate("mul", try_broadcast(a.shape(), b.shape()).value_or(Shape()), dtype, a.device());
  map_into<formula::Product>("mul", y, {a, b, factor}, promote(a.dtype(), b.dtype()));
  return record("mul", y, {a, b}, {{b, kFor<0>}, {a, kFor<1>}}, [factor](GradContext& ctx) {
    for (const int i : {0, 1}) {
      if (!ctx.needs(i)) continue;
      const Tensor other = ctx.saved(i);
      ctx.give(i, scaled_product(ctx.grad(), other, factor, promote(ctx.grad().dtype(), other.dtype())));
    }
  });
}

Tensor mul_add(const Tensor& a, const Tensor& b, const Tensor& c, DType dtype) {
  return record("mul_add", map<formula::MulAdd>("mul_add", {a, b, c}, dtype), {a, b, c},
                {{b, kFor<0>}, {a, kFor<1>}}, [](GradContext& ctx) {
                  for (const int i : {0, 1}) {
                    if (ctx.needs(i)) ctx.give(i, ctx.grad() * ctx.saved(i));
                  }
                  ctx.give(2, ctx.grad());
                });
}

}  // namespace lockstep::detail
