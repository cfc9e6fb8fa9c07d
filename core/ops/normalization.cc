#include <cmath>

#include <lockstep/core/elementwise.h>
#include <lockstep/core/normalization.h>
#include <lockstep/core/ops/fused.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/ops/normalization.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/calls/normalize_second.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep {

using namespace detail;
using kernels::compute_dtype;
using kernels::NormGeometry;

namespace {

// The input's gradient is an op too. It takes the incoming gradient in the bias's place, and saves it last.
constexpr int kIncoming = 2;
constexpr int kSavedIncoming = 3;

/// The rows of `statistics`, which has a column for each set.
enum Statistic { kMeans, kVariances, kInverseStds, kStatisticCount };

Tensor allocate_if(bool needed, const Tensor& x) {
  return needed ? allocate_like("backward", x, x.dtype()) : Tensor();
}

Tensor allocate_channels_if(bool needed, const Norm& norm, const Tensor& x) {
  return needed ? allocate("backward", norm.geometry.channels, compute_dtype(x.dtype()), x.device())
                : Tensor();
}

/// The normalisation in plain ops, which can be differentiated again, on [batch, group, channel, position].
struct Plain {
  Plain(const Norm& norm, const Tensor& input, const Tensor& statistics) : centred(norm.centred) {
    const NormGeometry& geometry = norm.geometry;
    const int64_t groups = std::max<int64_t>(geometry.groups, 1);
    shape = {geometry.batch, groups, geometry.channels / groups, geometry.spatial};
    within_set = geometry.per_channel() ? Dims{0, 3} : Dims{2, 3};
    // The forward's statistics serve as a constant origin and unit. They cancel, and keep the squares in
    // range.
    const Shape per_set =
        geometry.per_channel() ? Shape{geometry.channels, 1} : Shape{shape[0], groups, 1, 1};
    const Tensor unit = statistics[kInverseStds].view(per_set);
    const Tensor deviations = centre((grouped(input) - statistics[kMeans].view(per_set)) * unit);
    const Tensor rest = rsqrt(mean(square(deviations)) + unit * norm.eps * unit);
    inverse_std = rest * unit;
    z = deviations * rest;
  }

  Tensor grouped(const Tensor& x) const { return widened("backward", x).reshape(shape); }
  Tensor mean(const Tensor& x) const { return x.mean(within_set, true); }
  Tensor centre(const Tensor& x) const { return centred ? x - mean(x) : x; }
  Tensor times(const Tensor& x, const Tensor& weight) const {
    return weight.defined() ? x * weight.view({shape[1], -1, 1}) : x;
  }
  static Tensor by_channel(const Tensor& x) { return x.sum({0, 3}).view({-1}); }

  bool centred;
  Shape shape;
  Dims within_set;
  Tensor inverse_std;
  Tensor z;
};

/// Its kernels take only channels first.
void fused_second_backward(GradContext& ctx, Norm norm) {
  norm.geometry.channels_last = false;
  const Tensor x = ctx.saved(kNormInput).contiguous();
  const Tensor dy = ctx.saved(kSavedIncoming).contiguous();
  const Tensor u = ctx.grad().contiguous();
  const Tensor by_x = allocate_if(ctx.needs(kNormInput), x);
  const Tensor by_dy = allocate_if(ctx.needs(kIncoming), x);
  const Tensor by_weight = allocate_channels_if(ctx.needs(kNormWeight), norm, x);
  kernels::dispatch("backward", x.device(),
                    kernels::NormalizeSecondGrad{
                        .forward = norm_call(norm, x, ctx.saved(kNormWeight), ctx.saved(kNormStatistics)),
                        .dy = data(dy),
                        .u = data(u),
                        .by_x = data(by_x),
                        .by_dy = data(by_dy),
                        .by_weight = data(by_weight)});
  ctx.give(kNormInput, by_x);
  ctx.give(kNormWeight, by_weight);
  ctx.give(kIncoming, by_dy);
}

/// The formulas of `kernels::SecondMoments`.
void plain_second_backward(GradContext& ctx, const Norm& norm) {
  const Plain p(norm, ctx.saved(kNormInput), ctx.saved(kNormStatistics));
  const Shape shape = ctx.grad().shape();
  const Tensor weight = ctx.saved(kNormWeight);
  const Tensor dy = p.grouped(ctx.saved(kSavedIncoming));
  const Tensor u = p.centre(p.grouped(ctx.grad()));
  const Tensor uz = p.mean(u * p.z);
  const Tensor by_g = p.inverse_std * (u - p.z * uz);
  if (ctx.needs(kIncoming)) ctx.give(kIncoming, p.times(by_g, weight).reshape(shape));
  if (ctx.needs(kNormWeight)) ctx.give(kNormWeight, Plain::by_channel(by_g * dy));
  if (!ctx.needs(kNormInput)) return;
  const Tensor g = p.centre(p.times(dy, weight));
  const Tensor gz = p.mean(g * p.z);
  ctx.give(kNormInput,
           (-square(p.inverse_std) * (p.z * (p.mean(u * g) - 3 * uz * gz) + gz * u + uz * g)).reshape(shape));
}

}  // namespace

NormGeometry detail::channel_geometry(const char* op, const Tensor& x, int64_t groups) {
  if (x.dim() < 2) fail(op, ": the input must be [N, C, ...], got ", x.shape());
  // Batch norm over [N, C] has its channels last too. Those kernels compute in float alone.
  const int64_t spatial = part(x.shape(), 2, x.dim()).numel();
  const bool is_last = spatial == 1 ? groups == 0 : is_channels_last(x);
  return {.batch = x.size(0),
          .channels = x.size(1),
          .spatial = spatial,
          .groups = groups,
          .channels_last = is_last && x.dtype() != DType::F64};
}

Tensor detail::in_order_of(const NormGeometry& geometry, const Tensor& x) {
  return geometry.channels_last && geometry.spatial > 1 ? x.to(MemoryFormat::ChannelsLast) : x.contiguous();
}

kernels::Normalize detail::norm_call(const Norm& norm, const Tensor& x, const Tensor& weight,
                                     const Tensor& statistics) {
  const auto row = [&](Statistic which) {
    return kernels::advance(data(statistics), statistics.dtype(), which * norm.geometry.sets());
  };
  return {.dtype = x.dtype(),
          .geometry = norm.geometry,
          .eps = norm.eps,
          .x = data(x),
          .weight = data(weight),
          .mean = row(kMeans),
          .variance = row(kVariances),
          .inverse_std = row(kInverseStds),
          .centred = norm.centred};
}

Tensor detail::channel_values(const Tensor& values, DType dtype) {
  if (!values.defined()) return {};
  return (values.dim() == 1 ? values : values.flatten()).to(compute_dtype(dtype)).contiguous();
}

Tensor detail::allocate_norm_statistics(const char* op, const Norm& norm, const Tensor& x) {
  return allocate(op, {kStatisticCount, norm.geometry.sets()}, compute_dtype(x.dtype()), x.device());
}

// Under `create_graph` the input's gradient is still fused, since gradient penalties differentiate it in
// every step.
void detail::norm_backward(GradContext& ctx, const char* op, const Norm& norm, const Tensor& incoming) {
  const Tensor x = ctx.saved(kNormInput);
  const Tensor weight = ctx.saved(kNormWeight);
  const Tensor statistics = ctx.saved(kNormStatistics);
  const Tensor g = in_order_of(norm.geometry, incoming.to(x.dtype()));
  const bool affine = ctx.needs(kNormWeight) || ctx.needs(kNormBias);
  const Tensor dx = allocate_if(ctx.needs(kNormInput), x);
  Tensor dweight = allocate_channels_if(affine && !thread_modes.grad, norm, x);
  Tensor dbias = allocate_channels_if(dweight.defined(), norm, x);
  if (dx.defined() || dweight.defined()) {
    kernels::dispatch("backward", x.device(),
                      kernels::NormalizeGrad{.forward = norm_call(norm, x, weight, statistics),
                                             .dy = data(g),
                                             .dx = data(dx),
                                             .dweight = data(dweight),
                                             .dbias = data(dbias)});
  }
  if (dx.defined()) {
    ctx.give(kNormInput,
             record(op, dx, {x, weight, g}, {x, weight, statistics, g}, [norm](GradContext& second) {
               fused_or_plain<kernels::NormalizeSecondGrad>(second.grad().device(), fused_second_backward,
                                                            plain_second_backward, second, norm);
             }));
  }
  if (affine && thread_modes.grad) {
    const Plain plain(norm, x, statistics);
    const Tensor dy = plain.grouped(g);
    if (ctx.needs(kNormWeight)) dweight = Plain::by_channel(dy * plain.z);
    if (ctx.needs(kNormBias)) dbias = Plain::by_channel(dy);
  }
  ctx.give(kNormWeight, dweight);
  ctx.give(kNormBias, dbias);
}

Normalized detail::normalize(const char* op, const Norm& norm, const Tensor& input,
                             const Tensor& given_weight, const Tensor& given_bias) {
  const Tensor x = in_order_of(norm.geometry, input);
  const Tensor weight = channel_values(given_weight, x.dtype());
  const Tensor bias = channel_values(given_bias, x.dtype());
  const Tensor y = allocate_like(op, x, x.dtype());
  if (x.numel() == 0) {
    const auto give_zeros = [](GradContext& ctx) {
      for (const int i : {kNormInput, kNormWeight, kNormBias}) {
        if (ctx.needs(i)) ctx.give(i, ctx.grad().sum().expand(ctx.input_shape(i)));
      }
    };
    return {record(op, y, {x, weight, bias}, {}, give_zeros), {}};
  }
  const Tensor statistics = allocate_norm_statistics(op, norm, x);
  kernels::Normalize call = norm_call(norm, x, weight, statistics);
  call.bias = data(bias);
  call.y = data(y);
  kernels::dispatch(op, x.device(), call);
  const auto backward = [op, norm](GradContext& ctx) { norm_backward(ctx, op, norm, ctx.grad()); };
  return {record(op, y, {x, weight, bias}, {x, weight, statistics}, backward), statistics};
}

void detail::check_norm_arguments(const char* op, const Tensor& x, const Shape& channels,
                                  const Tensor& weight, const Tensor& bias, double eps) {
  check_floating(op, x);
  if (!(eps >= 0) || std::isinf(eps)) fail(op, ": eps must be finite and not negative, got ", eps);
  check_shape(op, "the weight", weight, channels);
  check_shape(op, "the bias", bias, channels);
  check_same_device(op, x, weight);
  check_same_device(op, x, bias);
}

Tensor group_norm(const Tensor& x, int64_t num_groups, const Tensor& weight, const Tensor& bias, double eps) {
  const NormGeometry geometry = channel_geometry("group_norm", x, num_groups);
  if (num_groups < 1 || geometry.channels % num_groups != 0)
    fail("group_norm: the channels of ", x.shape(), " cannot be split into ", num_groups, " groups");
  check_norm_arguments("group_norm", x, geometry.channels, weight, bias, eps);
  return normalize("group_norm", {geometry, eps}, x, weight, bias).output.to(format_of(x));
}

}  // namespace lockstep
