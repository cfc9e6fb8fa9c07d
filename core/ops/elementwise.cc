#include <cmath>
#include <numbers>

#include <lockstep/core/autograd/sum.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/tensor/checks.h>

namespace lockstep {

using namespace detail;
using Arg = const TensorOrScalar&;
using Ref = const Tensor&;

namespace {

void check_bool(const char* op, const Tensor& x) {
  if (x.dtype() != DType::Bool) fail(op, ": needs a bool tensor, got ", x.dtype());
}

/// The incoming gradient for a product that becomes that input's. If the product is still to be summed, or
/// goes to a wider input, it must not be rounded to 16 bits first.
Tensor gradient_for(const GradContext& ctx, int input) {
  const Tensor& g = ctx.grad();
  const bool is_final = ctx.input_shape(input) == g.shape() && ctx.input_dtype(input) == g.dtype();
  return is_final ? g : widened("backward", g);
}

template <class F>
Tensor flat(const char* op, const Tensor& x) {
  if (F::kKind == formula::Kind::Real && !is_floating_point(x.dtype())) return x.clone();
  return record(op, map<F>(op, {x}), {x}, {}, [](GradContext& ctx) { ctx.give(0, zeros_like(ctx.grad())); });
}

/// `maximum` or `minimum`. An input gets the gradient unless it loses, and half of it in a tie.
template <class F>
Tensor extreme(const char* op, Arg a, Arg b) {
  return record(op, map<F>(op, {a, b}), {a, b}, {a, b}, [](GradContext& ctx) {
    const Tensor shared = where(ctx.operand(0) == ctx.operand(1), ctx.grad() / 2, ctx.grad());
    for (const int i : {0, 1}) {
      const int loser = std::is_same_v<F, formula::Maximum> ? i : 1 - i;
      if (ctx.needs(i)) ctx.give(i, where(ctx.operand(loser) < ctx.operand(1 - loser), 0, shared));
    }
  });
}

void pow_backward(GradContext& ctx) {
  const Tensor g = widened("backward", ctx.grad());
  const TensorOrScalar base = ctx.operand(0);
  const TensorOrScalar exponent = ctx.operand(1);
  // x^0 and 0^e are constant, but their formulas would give 0 * inf.
  if (ctx.needs(0) && exponent.is_scalar()) {
    const double e = exponent.real();
    ctx.give(0, e == 0 ? zeros_like(g) : g * (pow(base.tensor().to(g.dtype()), e - 1) * e));
  } else if (ctx.needs(0)) {
    const Tensor e = exponent.tensor().to(g.dtype());
    ctx.give(0, g * (pow(where((base == 0) & (e == 0), 1, base), e - 1) * e));
  }
  if (!ctx.needs(1)) return;
  if (base.is_scalar()) return ctx.give(1, g * ctx.saved(2) * (base.real() == 0 ? 0 : std::log(base.real())));
  ctx.give(1, g * ctx.saved(2) * log(where(base == 0, 1, base).to(g.dtype())));
}

}  // namespace

Tensor operator-(Ref x) {
  if (x.dtype() == DType::Bool) fail("neg: a bool tensor cannot be negated; use ~");
  return record("neg", map<formula::Neg>("neg", {x}), {x}, {},
                [](GradContext& ctx) { ctx.give(0, -ctx.grad()); });
}

Tensor operator+(Arg a, Arg b) {
  return record("add", map<formula::Add>("add", {a, b}), {a, b}, {}, [](GradContext& ctx) {
    ctx.give(0, ctx.grad());
    ctx.give(1, ctx.grad());
  });
}

Tensor operator-(Arg a, Arg b) {
  const Tensor y = map<formula::Sub>("sub", {a, b});
  if (y.dtype() == DType::Bool)
    fail("sub: bool tensors cannot be subtracted; use != or convert them with to()");
  return record("sub", y, {a, b}, {}, [](GradContext& ctx) {
    ctx.give(0, ctx.grad());
    if (ctx.needs(1)) ctx.give(1, -sum_to(ctx.grad(), ctx.input_shape(1)));
  });
}

Tensor operator*(Arg a, Arg b) {
  return record("mul", map<formula::Mul>("mul", {a, b}), {a, b}, {{b, kFor<0>}, {a, kFor<1>}},
                [](GradContext& ctx) {
                  for (const int i : {0, 1}) {
                    if (ctx.needs(i)) ctx.give(i, gradient_for(ctx, i) * ctx.operand(i));
                  }
                });
}

Tensor operator/(Arg a, Arg b) {
  const Tensor y = map<formula::Div>("div", {a, b});
  return record("div", y, {a, b}, {b, {y, kFor<1>}}, [](GradContext& ctx) {
    const Tensor share =
        (ctx.needs(1) ? widened("backward", ctx.grad()) : gradient_for(ctx, 0)) / ctx.operand(0);
    ctx.give(0, share);
    if (ctx.needs(1)) ctx.give(1, -share * ctx.saved(1));
  });
}

Tensor operator==(Arg a, Arg b) { return map<formula::Equal>("eq", {a, b}); }
Tensor operator!=(Arg a, Arg b) { return map<formula::NotEqual>("ne", {a, b}); }
Tensor operator<(Arg a, Arg b) { return map<formula::Less>("lt", {a, b}); }
Tensor operator<=(Arg a, Arg b) { return map<formula::LessEqual>("le", {a, b}); }
Tensor operator>(Arg a, Arg b) { return map<formula::Less>("gt", {b, a}); }
Tensor operator>=(Arg a, Arg b) { return map<formula::LessEqual>("ge", {b, a}); }
Tensor isnan(Ref x) { return map<formula::NotEqual>("isnan", {x, x}); }
Tensor isfinite(Ref x) { return map<formula::Abs>("isfinite", {x}) < INFINITY; }

Tensor operator~(Ref x) {
  check_bool("operator~", x);
  return x == false;
}

Tensor operator&(Ref a, Ref b) {
  for (const Tensor* x : {&a, &b}) check_bool("operator&", *x);
  return map<formula::Minimum>("operator&", {a, b});
}

Tensor operator|(Ref a, Ref b) {
  for (const Tensor* x : {&a, &b}) check_bool("operator|", *x);
  return map<formula::Maximum>("operator|", {a, b});
}

Tensor pow(Arg base, Arg exponent) {
  const DType dtype = autocast_wide(result_type({base, exponent}));
  if (exponent.is_scalar()) {
    if (!is_floating_point(dtype) && exponent.real() < 0)
      fail("pow: integers have no negative powers; convert the base with to()");
    if (!base.is_scalar() && exponent.real() == 2) return square(base.tensor().to(dtype));
  }
  const Tensor y = map<formula::Pow>("pow", {base, exponent}, dtype);
  return record("pow", y, {base, exponent}, {base, exponent, {y, kFor<1>}}, pow_backward);
}

Tensor maximum(Arg a, Arg b) { return extreme<formula::Maximum>("maximum", a, b); }
Tensor minimum(Arg a, Arg b) { return extreme<formula::Minimum>("minimum", a, b); }

Tensor where(Ref condition, Arg given_a, Arg given_b) {
  check_bool("where", condition);
  const DType dtype = result_type({given_a, given_b});
  const TensorOrScalar a = saturated("where", given_a, dtype);
  const TensorOrScalar b = saturated("where", given_b, dtype);
  return record("where", map<formula::Where>("where", {condition, a, b}, dtype), {a, b}, {condition},
                [](GradContext& ctx) {
                  if (ctx.needs(0)) ctx.give(0, where(ctx.saved(0), ctx.grad(), 0));
                  if (ctx.needs(1)) ctx.give(1, where(ctx.saved(0), 0, ctx.grad()));
                });
}

Tensor clamp(Ref x, Arg min, Arg max) {
  if (!min.defined() && !max.defined()) fail("clamp: give at least one bound");
  const Tensor y = !max.defined()   ? map<formula::Maximum>("clamp", {x, min})
                   : !min.defined() ? map<formula::Minimum>("clamp", {x, max})
                                    : map<formula::Clamp>("clamp", {x, min, max});
  // The gradient goes to whichever argument the result equals, and to x first.
  return record("clamp", y, {x, min, max}, {y, x, {max, kFor<1, 2>}}, [](GradContext& ctx) {
    const Tensor inside = ctx.saved(0) == ctx.saved(1);
    if (ctx.needs(0)) ctx.give(0, where(inside, ctx.grad(), 0));
    if (!ctx.needs(1) && !ctx.needs(2)) return;
    const Tensor outside = where(inside, 0, ctx.grad());
    if (!ctx.operand(2).defined()) return ctx.give(1, outside);
    const Tensor at_max = ctx.saved(0) == ctx.operand(2);
    if (ctx.needs(1)) ctx.give(1, where(at_max, 0, outside));
    if (ctx.needs(2)) ctx.give(2, where(at_max, outside, 0));
  });
}

Tensor lerp(Ref start, Ref end, Arg weight) {
  return record("lerp", map<formula::Lerp>("lerp", {start, end, weight}), {start, end, weight},
                {{weight, kFor<0, 1>}, {start, kFor<2>}, {end, kFor<2>}}, [](GradContext& ctx) {
                  const Tensor g = widened("backward", ctx.grad());
                  if (ctx.needs(0) || ctx.needs(1)) {
                    const Tensor to_end = g * ctx.operand(0);
                    if (ctx.needs(0)) ctx.give(0, g - to_end);
                    ctx.give(1, to_end);
                  }
                  if (ctx.needs(2)) ctx.give(2, g * (ctx.saved(2).to(g.dtype()) - ctx.saved(1)));
                });
}

Tensor sign(Ref x) { return flat<formula::Sign>("sign", x); }
Tensor floor(Ref x) { return flat<formula::Floor>("floor", x); }
Tensor ceil(Ref x) { return flat<formula::Ceil>("ceil", x); }
Tensor round(Ref x) { return flat<formula::Round>("round", x); }

Tensor square(Ref x) {
  return record("square", map<formula::Mul>("square", {x, x}, autocast_wide(x.dtype())), {x}, {x},
                [](GradContext& ctx) {
                  const Tensor in = ctx.saved(0);
                  ctx.give(0, scaled_product(ctx.grad(), in, 2, in.dtype()));
                });
}

Tensor reciprocal(Ref x) { return 1 / x.to(autocast_wide(x.dtype())); }

Tensor abs(Ref x) {
  return unary<formula::Abs>("abs", x, From::Input, [](Ref g, Ref in) { return g * sign(in); });
}

Tensor sqrt(Ref x) {
  return unary<formula::Sqrt>("sqrt", x, From::Output, [](Ref g, Ref y) { return g / (2 * y); });
}

Tensor rsqrt(Ref x) {
  return unary<formula::Rsqrt>("rsqrt", x, From::Output,
                               in_full_width([](Ref g, Ref y) { return -0.5 * g * y * y * y; }), Range::Wide);
}

Tensor exp(Ref x) {
  // An f16 result underflows where its product with a scaled gradient does not.
  if (autocast_wide(x.dtype()) == DType::F16)
    return unary<formula::Exp>("exp", x, From::Input,
                               in_full_width([](Ref g, Ref in) { return g * exp(in); }));
  return unary<formula::Exp>("exp", x, From::Output, [](Ref g, Ref y) { return g * y; }, Range::Wide);
}

Tensor expm1(Ref x) {
  return unary<formula::Expm1>("expm1", x, From::Input,
                               in_full_width([](Ref g, Ref in) { return g * exp(in); }), Range::Wide);
}

Tensor log(Ref x) {
  return unary<formula::Log>("log", x, From::Input, [](Ref g, Ref in) { return g / in; }, Range::Wide);
}

Tensor log1p(Ref x) {
  return unary<formula::Log1p>("log1p", x, From::Input,
                               in_full_width([](Ref g, Ref in) { return g / (in + 1); }), Range::Wide);
}

Tensor sin(Ref x) {
  return unary<formula::Sin>("sin", x, From::Input, in_full_width([](Ref g, Ref in) { return g * cos(in); }));
}

Tensor cos(Ref x) {
  return unary<formula::Cos>("cos", x, From::Input,
                             in_full_width([](Ref g, Ref in) { return -g * sin(in); }));
}

Tensor erf(Ref x) {
  return unary<formula::Erf>("erf", x, From::Input, in_full_width([](Ref g, Ref in) {
                               return g * exp(-square(in)) * (2 * std::numbers::inv_sqrtpi);
                             }));
}

}  // namespace lockstep
