#pragma once

// Differentiable elementwise building blocks that are not public.

#include <lockstep/core/autograd/node.h>
#include <lockstep/core/ops/autocast.h>
#include <lockstep/core/tensor/map.h>

namespace lockstep::detail {

/// A floating-point `x` in fp32 or wider. Any other is an error.
Tensor widened(const char* op, const Tensor& x);
/// A value to fill a tensor of `dtype` with. A finite one stays finite, as the nearest that a floating-point
/// dtype holds, so that a mask of -1e9 does not turn into -infinity in f16, and the softmax after it into
/// NaN.
TensorOrScalar saturated(const char* op, const TensorOrScalar& value, DType dtype);

/// a / b, but 0 where b is 0.
Tensor div_or_zero(const Tensor& a, const Tensor& b);
/// `x` where `gate` is positive, else x * slope. It is constant in `gate`.
Tensor gated(const Tensor& x, const Tensor& gate, double slope);
/// a * b * factor, computed in the wider of their types and stored in `dtype`.
Tensor scaled_product(const Tensor& a, const Tensor& b, double factor, DType dtype);
/// What a unary op's gradient is computed from.
enum class From { Input, Output };
enum class Range { Ordinary, Wide };  ///< a `Wide` op gives fp32 under autocast

/// Wraps a gradient that takes several ops, so that a 16-bit one is neither rounded nor overflows between
/// them.
template <class Function>
auto in_full_width(Function gradient) {
  return [gradient](const Tensor& g, const Tensor& value) {
    return gradient(widened("backward", g), widened("backward", value));
  };
}

/// Applies and records F. `gradient(g, value)` gets the incoming gradient, and the input or the output.
template <class F, class Function>
Tensor unary(const char* op, const Tensor& x, From from, Function gradient, Range range = Range::Ordinary) {
  const Tensor y = map<F>(op, {x}, range == Range::Wide ? autocast_wide(x.dtype()) : x.dtype());
  return record(op, y, {x}, {from == From::Input ? x : y}, [gradient](GradContext& ctx) {
    ctx.give(0, gradient(ctx.grad(), ctx.saved(0).to(ctx.grad().dtype())));
  });
}

}  // namespace lockstep::detail
