#include <numbers>

#include <lockstep/core/activations.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/fused.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/calls/map.h>

namespace lockstep {

using namespace detail;
using Ref = const Tensor&;

namespace {

/// Applies F. Its gradient is the one formula `Fused`, of which `plain` is the equivalent.
template <class F, class Fused>
Tensor activation(const char* op, Ref x, From from, Tensor (*plain)(Ref, Ref)) {
  return unary<F>(op, x, from, [op, plain](Ref g, Ref value) {
    return fused_or_plain<kernels::Map>(
        g.device(), [&] { return map<Fused>(op, {g, value}); },
        [&] { return in_full_width(plain)(g, value); });
  });
}

bool is_16_bits(Ref x) { return x.dtype() == DType::F16 || x.dtype() == DType::BF16; }

}  // namespace

Tensor relu(Ref x) {
  return unary<formula::Relu>("relu", x, From::Output, [](Ref g, Ref y) { return gated(g, y, 0); });
}

Tensor leaky_relu(Ref x, double negative_slope) {
  check_floating("leaky_relu", x);
  const Tensor y = map<formula::Gate>("leaky_relu", {x, x, negative_slope});
  // The next layer saves the output anyway, and it has the input's sign unless the slope is negative.
  return record("leaky_relu", y, {x}, {negative_slope < 0 ? x : y}, [negative_slope](GradContext& ctx) {
    ctx.give(0, gated(ctx.grad(), ctx.saved(0), negative_slope));
  });
}

Tensor gelu(Ref x, const GeluOptions& options) {
  if (options.approximate == GeluApproximation::Tanh) {
    return activation<formula::GeluTanh, formula::GeluTanhGrad>("gelu", x, From::Input, [](Ref g, Ref in) {
      const Tensor near = clamp(in, -formula::GeluTanhGrad::kFlatBeyond, formula::GeluTanhGrad::kFlatBeyond);
      const Tensor cubic = formula::GeluTanh::kCubic * square(near);
      const Tensor s = sigmoid(near * (formula::GeluTanh::kLinear + cubic));
      return g * s * (1 + near * (1 - s) * (formula::GeluTanh::kLinear + 3 * cubic));
    });
  }
  return activation<formula::Gelu, formula::GeluGrad>("gelu", x, From::Input, [](Ref g, Ref in) {
    const Tensor density = exp(-0.5 * square(in)) * (std::numbers::inv_sqrtpi / std::numbers::sqrt2);
    return g * (0.5 * (1 + erf(in / std::numbers::sqrt2)) + in * density);
  });
}

Tensor silu(Ref x) {
  return activation<formula::Silu, formula::SiluGrad>("silu", x, From::Input, [](Ref g, Ref in) {
    const Tensor s = sigmoid(in);
    return g * s * (1 + in * (1 - s));
  });
}

Tensor sigmoid(Ref x) {
  if (is_16_bits(x)) {
    return activation<formula::Sigmoid, formula::SigmoidGradOfInput>(
        "sigmoid", x, From::Input, [](Ref g, Ref in) { return g * sigmoid(in) * sigmoid(-in); });
  }
  return activation<formula::Sigmoid, formula::SigmoidGrad>("sigmoid", x, From::Output,
                                                            [](Ref g, Ref y) { return g * y * (1 - y); });
}

Tensor tanh(Ref x) {
  if (is_16_bits(x)) {
    return activation<formula::Tanh, formula::TanhGradOfInput>(
        "tanh", x, From::Input, [](Ref g, Ref in) { return g * (4 * sigmoid(2 * in) * sigmoid(-2 * in)); });
  }
  return activation<formula::Tanh, formula::TanhGrad>("tanh", x, From::Output,
                                                      [](Ref g, Ref y) { return g * (1 - square(y)); });
}

Tensor softplus(Ref x) {
  return unary<formula::Softplus>("softplus", x, From::Input,
                                  in_full_width([](Ref g, Ref in) { return g * sigmoid(in); }), Range::Wide);
}

}  // namespace lockstep
