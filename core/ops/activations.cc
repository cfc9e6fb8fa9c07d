// Each first derivative is one fused kernel. Under `create_graph` it is plain ops instead, which can be
// differentiated again.

#include <numbers>

#include <lockstep/core/activations.h>
#include <lockstep/core/autograd.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/tensor/checks.h>

namespace lockstep {

using namespace detail;
using Ref = const Tensor&;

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
    return unary<formula::GeluTanh>("gelu", x, From::Input, [](Ref g, Ref in) {
      if (!is_grad_enabled()) return map<formula::GeluTanhGrad>("gelu", {g, in});
      const Tensor wide = widened("gelu", in);  // the cube overflows fp16
      const Tensor cubic = formula::GeluTanh::kCubic * square(wide);
      const Tensor s = sigmoid(wide * (formula::GeluTanh::kLinear + cubic));
      return g * s * (1 + wide * (1 - s) * (formula::GeluTanh::kLinear + 3 * cubic));
    });
  }
  return unary<formula::Gelu>("gelu", x, From::Input, [](Ref g, Ref in) {
    if (!is_grad_enabled()) return map<formula::GeluGrad>("gelu", {g, in});
    const Tensor density = exp(-0.5 * square(in)) * (std::numbers::inv_sqrtpi / std::numbers::sqrt2);
    return g * (0.5 * (1 + erf(in / std::numbers::sqrt2)) + in * density);
  });
}

Tensor silu(Ref x) {
  return unary<formula::Silu>("silu", x, From::Input, [](Ref g, Ref in) {
    if (!is_grad_enabled()) return map<formula::SiluGrad>("silu", {g, in});
    const Tensor s = sigmoid(in);
    return g * s * (1 + in * (1 - s));
  });
}

Tensor sigmoid(Ref x) {
  return unary<formula::Sigmoid>("sigmoid", x, From::Output, [](Ref g, Ref y) {
    return is_grad_enabled() ? g * y * (1 - y) : map<formula::SigmoidGrad>("sigmoid", {g, y});
  });
}

Tensor tanh(Ref x) {
  return unary<formula::Tanh>("tanh", x, From::Output, [](Ref g, Ref y) {
    return is_grad_enabled() ? g * (1 - square(y)) : map<formula::TanhGrad>("tanh", {g, y});
  });
}

Tensor softplus(Ref x) {
  return unary<formula::Softplus>(
      "softplus", x, From::Input, [](Ref g, Ref in) { return g * sigmoid(in); }, Range::Wide);
}

}  // namespace lockstep
