// Two batched products with one kernel between them, which scales, adds, masks, normalises and drops.

#include <algorithm>
#include <cmath>

#include <lockstep/core/attention.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/attention.h>
#include <lockstep/core/ops/fused.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/ops/matmul.h>
#include <lockstep/core/ops/random.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/calls/attention.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep {

using namespace detail;

namespace {

enum ScoreInput { kScores, kScoreBias, kAdditiveMask };
enum SavedValue { kWeights, kDropped };

void fused_backward(GradContext& ctx, double scale) {
  const Tensor weights = ctx.saved(kWeights);
  const Tensor g = ctx.grad().contiguous();
  const auto allocate_like = [&] { return allocate("backward", g.shape(), g.dtype(), g.device()); };
  const bool both = scale != 1 && (ctx.needs(kScoreBias) || ctx.needs(kAdditiveMask));
  const Tensor dscores = allocate_like();
  const Tensor daddends = both ? allocate_like() : dscores;
  if (g.numel() > 0) {
    kernels::dispatch("backward", g.device(),
                      kernels::AttentionSoftmaxGrad{.dtype = g.dtype(),
                                                    .rows = g.numel() / g.size(-1),
                                                    .keys = g.size(-1),
                                                    .scale = scale,
                                                    .weights = data(weights),
                                                    .dropped = data(ctx.saved(kDropped)),
                                                    .dy = data(g),
                                                    .dscores = data(dscores),
                                                    .daddends = both ? data(daddends) : nullptr});
  }
  ctx.give(kScores, dscores);
  ctx.give(kScoreBias, daddends);
  ctx.give(kAdditiveMask, daddends);
}

/// The same in plain ops, which can be differentiated again.
void plain_backward(GradContext& ctx, double scale) {
  const Tensor pulls = widened("backward", ctx.grad()) * ctx.saved(kDropped);
  const Tensor daddends = pulls - ctx.saved(kWeights) * pulls.sum(-1, true);
  if (ctx.needs(kScores)) ctx.give(kScores, daddends * scale);
  ctx.give(kScoreBias, daddends);
  ctx.give(kAdditiveMask, daddends);
}

/// A bias or a mask as the kernel takes it: with dense rows, and still broadcast in the other dimensions.
struct Rows {
  Tensor dense;
  Shape strides;

  Rows(const Tensor& given, const Tensor& scores, DType dtype) : strides(scores.shape()) {
    std::ranges::fill(strides, 0);
    if (!given.defined()) return;
    const Shape shape = join(part(given.shape(), 0, std::max(given.dim() - 1, 0)), scores.size(-1));
    dense = given.detach().expand(shape).to(dtype).contiguous();
    strides = broadcast_strides(dense, scores.shape());
  }
};

Tensor attention_weights(const char* op, const Tensor& scores, const AttentionOptions& options,
                         double scale) {
  const bool boolean = options.attn_mask.defined() && options.attn_mask.dtype() == DType::Bool;
  const Tensor additive = boolean ? Tensor() : options.attn_mask;
  const bool drops = options.dropout_p > 0;
  const Tensor draw = drops ? take_draw(op, scores.device()) : Tensor();
  const Tensor weights = allocate(op, scores.shape(), scores.dtype(), scores.device());
  const Tensor dropped = drops ? allocate(op, scores.shape(), scores.dtype(), scores.device()) : Tensor();
  if (scores.numel() > 0) {
    const Rows bias(options.bias, scores, kernels::compute_dtype(scores.dtype()));
    const Rows added(additive, scores, kernels::compute_dtype(scores.dtype()));
    const Rows allowed(boolean ? options.attn_mask : Tensor(), scores, DType::Bool);
    const Shape rows = part(scores.shape(), 0, scores.dim() - 1);
    kernels::dispatch(
        op, scores.device(),
        kernels::AttentionSoftmax{.dtype = scores.dtype(),
                                  .queries = scores.size(-2),
                                  .keys = scores.size(-1),
                                  .scale = scale,
                                  .causal = options.is_causal,
                                  .scores = data(scores),
                                  .addends = {data(bias.dense), data(added.dense)},
                                  .allowed = data<uint8_t>(allowed.dense),
                                  .rows = {rows, {&bias.strides, &added.strides, &allowed.strides}},
                                  .weights = data(weights),
                                  .dropout = {data<kernels::RandomState>(draw), options.dropout_p},
                                  .dropped = data(dropped)});
  }
  const auto recorded = [&](const Tensor& output) {
    return record(op, output, {scores, options.bias, additive}, {weights, output}, [scale](GradContext& ctx) {
      fused_or_plain<kernels::AttentionSoftmaxGrad>(ctx.grad().device(), fused_backward, plain_backward, ctx,
                                                    scale);
    });
  };
  // With dropout, only a higher derivative goes through the weights' own node.
  recorded(weights);
  return drops ? recorded(dropped) : weights;
}

/// The leading dimensions of the result.
Shape check_shapes(const char* op, const Tensor& query, const Tensor& key, const Tensor& value) {
  const auto refuse = [&](const char* why) {
    fail(op, ": cannot attend with a query of ", query.shape(), ", a key of ", key.shape(),
         " and a value of ", value.shape(), "; ", why);
  };
  if (std::min({query.dim(), key.dim(), value.dim()}) < 2 || query.size(-1) != key.size(-1) ||
      key.size(-2) != value.size(-2))
    refuse("they must be [..., L, E], [..., S, E] and [..., S, Ev]");
  std::optional<Shape> batch = Shape();
  for (const Tensor* x : {&query, &key, &value}) {
    batch = try_broadcast(*batch, part(x->shape(), 0, x->dim() - 2));
    if (!batch) refuse("the leading dimensions do not broadcast");
  }
  return *batch;
}

void check_options(const char* op, const AttentionOptions& options, const Tensor& query,
                   const Shape& scores) {
  check_probability(op, "dropout_p", options.dropout_p);
  if (options.scale && !std::isfinite(*options.scale))
    fail(op, ": the scale must be finite, got ", *options.scale);
  const Tensor& mask = options.attn_mask;
  if (mask.defined() && mask.dtype() != DType::Bool && !is_floating_point(mask.dtype()))
    fail(op, ": attn_mask must be bool or floating-point, got ", mask.dtype(),
         "; for ones and zeros pass mask != 0");
  if (options.bias.defined() && !is_floating_point(options.bias.dtype()))
    fail(op, ": the bias must be floating-point, got ", options.bias.dtype(),
         "; a bool mask goes in attn_mask");
  for (const auto& [name, x] : {std::pair{"attn_mask", &mask}, {"the bias", &options.bias}}) {
    check_same_device(op, query, *x);
    if (x->defined() && !broadcasts_to(x->shape(), scores))
      fail(op, ": ", name, " of ", x->shape(), " does not broadcast to the scores, which are ", scores);
  }
}

}  // namespace

Attended detail::attend(const char* op, const Tensor& query, const Tensor& key, const Tensor& value,
                        const AttentionOptions& options) {
  const Shape batch = check_shapes(op, query, key, value);
  const Shape scores_shape = join(batch, {query.size(-2), key.size(-2)});
  check_options(op, options, query, scores_shape);
  const Shape grid =
      batch.empty() ? Shape{1, 1} : Shape{part(batch, 0, batch.size() - 1).numel(), batch[batch.size() - 1]};
  const auto as_heads = [&](const Tensor& x) {
    const Shape matrix{x.size(-2), x.size(-1)};
    return x.shape() == join(grid, matrix) ? x : x.expand(join(batch, matrix)).reshape(join(grid, matrix));
  };
  const Tensor q = as_heads(autocast_narrow(query));
  const Tensor k = as_heads(autocast_narrow(key));
  const Tensor v = as_heads(autocast_narrow(value));
  check_floating(op, q);
  check_same_dtype_and_device(op, q, k);
  check_same_dtype_and_device(op, q, v);
  const double scale =
      options.scale.value_or(1 / std::sqrt(static_cast<double>(std::max<int64_t>(q.size(-1), 1))));
  const Tensor weights =
      attention_weights(op, heads_times_transposed(op, q, k).view(scores_shape), options, scale);
  const Tensor output = heads_times(op, as_heads(weights), v, q);
  return {output.reshape(join(batch, {q.size(-2), v.size(-1)})), weights};
}

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  return attend("scaled_dot_product_attention", query, key, value, options).output;
}

}  // namespace lockstep
