// Batch norm, with its running statistics, and fused with the residual sum and the ReLU that follow it in a
// ResNet.

#include <lockstep/core/activations.h>
#include <lockstep/core/autograd/sum.h>
#include <lockstep/core/checkpoint.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/normalization.h>
#include <lockstep/core/ops/in_place.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/ops/normalization.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/calls/running_statistics.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep {

using namespace detail;
using kernels::NormGeometry;

namespace {

constexpr const char* kNormRelu = "batch_norm_relu";
// What its node has beyond a norm's.
constexpr int kResidual = 3;
constexpr int kSavedBias = 3;
constexpr int kSavedOutput = 4;

void update_running(const Tensor& mean, const Tensor& variance, const Tensor& statistics, int64_t count,
                    const BatchNormFuncOptions& options) {
  const auto modes = plain_modes();
  const auto written = [&](const Tensor& x) -> kernels::UpdateRunningStatistics::Array {
    if (!x.defined()) return {};
    begin_write("batch_norm", x, {});
    return {data(x), x.dtype(), x.dim() > 0 ? x.strides()[0] : 0};
  };
  kernels::dispatch("batch_norm", mean.device(),
                    kernels::UpdateRunningStatistics{
                        .channels = mean.numel(),
                        .batch = {data(statistics), statistics.dtype()},
                        .correction = static_cast<double>(count) / static_cast<double>(count - 1),
                        .momentum = options.momentum,
                        .mean = written(mean),
                        .variance = written(variance),
                        .count = written(options.num_batches_tracked)});
}

/// (x - mean) * scale + bias. Folding the mean into the bias would lose x's last digits if the mean is large.
Tensor with_running_statistics(const NormGeometry& geometry, const Tensor& input, const Tensor& running_mean,
                               const Tensor& running_var, const Tensor& weight, const Tensor& given_bias,
                               double eps) {
  const char* op = "batch_norm";
  const Tensor x = in_order_of(geometry, input);
  // A copy, since training may move the running mean before this op's backward.
  const Tensor mean = channel_values(running_mean, x.dtype()).clone();
  const Tensor bias = channel_values(given_bias, x.dtype());
  Tensor scale = rsqrt(channel_values(running_var, x.dtype()) + eps);
  if (weight.defined()) scale = scale * channel_values(weight, x.dtype());
  const Tensor y = allocate_like(op, x, x.dtype());
  if (x.numel() > 0) {
    kernels::dispatch(op, x.device(),
                      kernels::Normalize{.dtype = x.dtype(),
                                         .geometry = geometry,
                                         .x = data(x),
                                         .bias = data(bias),
                                         .mean = data(mean),
                                         .inverse_std = data(scale),
                                         .y = data(y),
                                         .given_statistics = true});
  }
  enum { kX, kMean, kScale, kShift };
  return record(op, y, {x, mean, scale, bias}, {{x, kFor<kScale>}, mean, scale}, [](GradContext& ctx) {
    const Tensor& g = ctx.grad();
    Shape along = part(g.shape(), 1, g.dim());
    std::fill(along.begin() + 1, along.end(), 1);
    const auto by_channel = [&](const Tensor& terms) {
      return widened("backward", sum_to(terms, along)).flatten();
    };
    if (ctx.needs(kX)) ctx.give(kX, scaled_product(g, ctx.saved(kScale).view(along), 1, g.dtype()));
    if (ctx.needs(kMean)) ctx.give(kMean, -by_channel(g) * ctx.saved(kScale));
    if (ctx.needs(kScale)) ctx.give(kScale, by_channel(g * (ctx.saved(kX) - ctx.saved(kMean).view(along))));
    if (ctx.needs(kShift)) ctx.give(kShift, by_channel(g));
  });
}

void norm_relu_backward(GradContext& ctx, const Norm& norm, bool has_residual) {
  const NormGeometry& geometry = norm.geometry;
  if (thread_modes.grad || !geometry.channels_last) {
    const Tensor g = gated(ctx.grad(), ctx.saved(kSavedOutput), 0);
    norm_backward(ctx, kNormRelu, norm, g);
    return ctx.give(kResidual, g);
  }
  const Tensor x = ctx.saved(kNormInput);
  const Tensor dy = in_order_of(geometry, ctx.grad());
  const Tensor addend = ctx.addend().defined() ? in_order_of(geometry, ctx.addend()) : Tensor();
  const Tensor dx = ctx.needs(kNormInput) ? allocate_like("backward", x, x.dtype()) : Tensor();
  const Tensor dresidual = has_residual ? allocate_like("backward", x, x.dtype()) : Tensor();
  const Tensor dweight = allocate("backward", geometry.channels, DType::F32, x.device());
  const Tensor dbias = allocate("backward", geometry.channels, DType::F32, x.device());
  kernels::Normalize forward = norm_call(norm, x, ctx.saved(kNormWeight), ctx.saved(kNormStatistics));
  forward.bias = data(ctx.saved(kSavedBias));
  forward.y = data(ctx.saved(kSavedOutput));
  forward.relu = true;
  kernels::dispatch("backward", x.device(),
                    kernels::NormalizeGrad{.forward = forward,
                                           .dy = data(dy),
                                           .dx = data(dx),
                                           .dweight = data(dweight),
                                           .dbias = data(dbias),
                                           .dresidual = data(dresidual),
                                           .addend = data(addend)});
  ctx.give(kNormInput, dx);
  ctx.give(kNormWeight, dweight);
  ctx.give(kNormBias, dbias);
  ctx.give(kResidual, dresidual);
}

/// For a non-empty input, and a residual that has its shape and dtype if there is one.
Normalized normalize_with_relu(const Norm& norm, const Tensor& input, const Tensor& given_residual,
                               const Tensor& given_weight, const Tensor& given_bias) {
  const bool adds = given_residual.defined();
  const Tensor x = in_order_of(norm.geometry, input);
  const Tensor residual = adds ? in_order_of(norm.geometry, given_residual) : Tensor();
  const Tensor weight = channel_values(given_weight, x.dtype());
  const Tensor bias = channel_values(given_bias, x.dtype());
  const Tensor y = allocate_like(kNormRelu, x, x.dtype());
  const Tensor statistics = allocate_norm_statistics(kNormRelu, norm, x);
  kernels::Normalize call = norm_call(norm, x, weight, statistics);
  call.bias = data(bias);
  call.y = data(y);
  call.relu = true;
  call.residual = data(residual);
  kernels::dispatch(kNormRelu, x.device(), call);
  const TensorOrScalar inputs[] = {x, weight, bias, residual};
  if (should_record(kNormRelu, y, inputs)) {
    const Saved saved[] = {x, weight, statistics, bias, y};
    // A block's output goes both into the next block and around it, so its gradient is a sum of two.
    attach(kNormRelu, y, inputs, saved, [norm, adds](GradContext& ctx) {
      norm_relu_backward(ctx, norm, adds);
    }).takes_addend = adds && norm.geometry.channels_last;
  }
  return {y, statistics};
}

/// Checks the arguments, and in training calls `normalized(norm)` and updates the running statistics.
template <class Normalizer>
Tensor run_batch_norm(const char* op, const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                      const Tensor& weight, const Tensor& bias, const BatchNormFuncOptions& options,
                      const Normalizer& normalized) {
  const NormGeometry geometry = channel_geometry(op, x, 0);
  check_norm_arguments(op, x, geometry.channels, weight, bias, options.eps);
  check_probability(op, "momentum", options.momentum);
  for (const Tensor* running : {&running_mean, &running_var}) {
    if (!running->defined() && (!options.training || running_mean.defined() || running_var.defined())) {
      fail(op, ": running_mean and running_var are both needed, unless both are left out in training");
    }
    check_shape(op, "a running statistic", *running, geometry.channels);
    check_same_device(op, x, *running);
  }
  if (const Tensor& count = options.num_batches_tracked; count.defined() && count.numel() != 1)
    fail(op, ": num_batches_tracked must have one element, got ", count.shape());
  check_same_device(op, x, options.num_batches_tracked);
  if (!options.training)
    return with_running_statistics(geometry, x, running_mean, running_var, weight, bias, options.eps)
        .to(format_of(x));
  if (geometry.set_size() == 1)
    fail(op, ": training needs more than one value per channel, got ", x.shape(),
         "; use a larger batch or eval()");
  const Normalized result = normalized(Norm{geometry, options.eps});
  if (running_mean.defined() && result.statistics.defined() && !is_recomputing())
    update_running(running_mean, running_var, result.statistics, geometry.set_size(), options);
  return result.output.to(format_of(x));
}

}  // namespace

Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                  const Tensor& weight, const Tensor& bias, const BatchNormFuncOptions& options) {
  const char* op = "batch_norm";
  return run_batch_norm(op, x, running_mean, running_var, weight, bias, options,
                        [&](const Norm& norm) { return normalize(op, norm, x, weight, bias); });
}

Tensor batch_norm_relu(const Tensor& x, const Tensor& residual, const Tensor& running_mean,
                       const Tensor& running_var, const Tensor& weight, const Tensor& bias,
                       const BatchNormFuncOptions& options) {
  check_shape(kNormRelu, "the residual", residual, x.shape());
  check_same_device(kNormRelu, x, residual);
  const bool fuses =
      options.training && x.numel() > 0 && (!residual.defined() || residual.dtype() == x.dtype());
  const Tensor y =
      run_batch_norm(kNormRelu, x, running_mean, running_var, weight, bias, options, [&](const Norm& norm) {
        return fuses ? normalize_with_relu(norm, x, residual, weight, bias)
                     : normalize(kNormRelu, norm, x, weight, bias);
      });
  return fuses ? y : relu(residual.defined() ? y + residual : y);
}

}  // namespace lockstep
