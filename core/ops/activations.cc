#include <numbers>

#include <lockstep/core/activations.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/fused.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/ops/matmul.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/calls/gelu_bias_grad.h>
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

Tensor gelu_gradient(Ref g, Ref x) {
  const Tensor density = exp(-0.5 * square(x)) * (std::numbers::inv_sqrtpi / std::numbers::sqrt2);
  return g * (0.5 * (1 + erf(x / std::numbers::sqrt2)) + x * density);
}

Tensor gelu_tanh_gradient(Ref g, Ref x) {
  const Tensor near = clamp(x, -formula::GeluTanhGrad::kFlatBeyond, formula::GeluTanhGrad::kFlatBeyond);
  const Tensor cubic = formula::GeluTanh::kCubic * square(near);
  const Tensor s = sigmoid(near * (formula::GeluTanh::kLinear + cubic));
  return g * s * (1 + near * (1 - s) * (formula::GeluTanh::kLinear + 3 * cubic));
}

void linear_gelu_backward(GradContext& ctx, bool is_tanh) {
  const Tensor inner = ctx.saved(0);
  const Tensor bias = ctx.saved(1);
  if (thread_modes.grad) {
    // Adding this zero restores the dependence on the bias, which the product's node lacks.
    const Tensor dx = in_full_width(is_tanh ? gelu_tanh_gradient : gelu_gradient)(
        ctx.grad(), inner + (bias - bias.detach()));
    ctx.give(0, dx);
    return ctx.give(1, dx);
  }
  const Tensor g = ctx.grad().contiguous();
  const Tensor dx = allocate("backward", g.shape(), g.dtype(), g.device());
  const Tensor dbias = allocate("backward", bias.shape(), kernels::compute_dtype(g.dtype()), g.device());
  kernels::dispatch("backward", g.device(),
                    kernels::GeluBiasGrad{.dtype = g.dtype(),
                                          .rows = g.numel() / g.size(-1),
                                          .columns = g.size(-1),
                                          .is_tanh = is_tanh,
                                          .x = data(inner),
                                          .dy = data(g),
                                          .dx = data(dx),
                                          .dbias = data(dbias)});
  ctx.give(0, dx);
  ctx.give(1, dbias);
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
  if (options.approximate == GeluApproximation::Tanh)
    return activation<formula::GeluTanh, formula::GeluTanhGrad>("gelu", x, From::Input, gelu_tanh_gradient);
  return activation<formula::Gelu, formula::GeluGrad>("gelu", x, From::Input, gelu_gradient);
}

// The product's node does not know the bias, so that this op's node alone gives it a gradient.
Tensor linear_gelu(Ref x, Ref weight, Ref bias, const GeluOptions& options) {
  const char* op = "linear_gelu";
  const LinearArguments arguments(op, x, weight, bias);
  if (!bias.defined() || !bias.requires_grad() || !thread_modes.grad || x.numel() == 0 || weight.numel() == 0)
    return gelu(arguments.apply(op), options);
  const Tensor inner = arguments.apply(op, /*differentiates_bias=*/false);
  const bool is_tanh = options.approximate == GeluApproximation::Tanh;
  const Tensor y = is_tanh ? map<formula::GeluTanh>(op, {inner}) : map<formula::Gelu>(op, {inner});
  return record(op, y, {inner, bias}, {inner, bias},
                [is_tanh](GradContext& ctx) { linear_gelu_backward(ctx, is_tanh); });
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
