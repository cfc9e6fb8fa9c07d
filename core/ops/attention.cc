// Checks attention's arguments, brings them to four dimensions, and picks one of the ways that
// attention_problem.h lists.

#include <algorithm>
#include <cmath>

#include <lockstep/core/autograd/node.h>
#include <lockstep/core/ops/attention_blocks.h>
#include <lockstep/core/ops/attention_fused.h>
#include <lockstep/core/ops/attention_plain.h>
#include <lockstep/core/ops/autocast.h>
#include <lockstep/core/ops/random.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/snapshot.h>

namespace lockstep {

using namespace detail;

namespace {

int64_t heads_of(const Tensor& x) { return x.dim() > 2 ? x.size(-3) : 1; }

/// The leading dimensions of the result.
Shape check_shapes(const char* op, const Tensor& query, const Tensor& key, const Tensor& value,
                   bool enable_gqa) {
  const auto refuse = [&](const char* why) {
    fail(op, ": cannot attend with a query of ", query.shape(), ", a key of ", key.shape(),
         " and a value of ", value.shape(), "; ", why);
  };
  if (std::min({query.dim(), key.dim(), value.dim()}) < 2 || query.size(-1) != key.size(-1) ||
      key.size(-2) != value.size(-2))
    refuse("they must be [..., L, E], [..., S, E] and [..., S, Ev]");
  const auto leading = [](const Tensor& x) { return part(x.shape(), 0, x.dim() - 2); };
  std::optional<Shape> batch = try_broadcast(leading(key), leading(value));
  if (batch && enable_gqa && !batch->empty()) {
    int64_t& heads = (*batch)[batch->size() - 1];
    if (heads != heads_of(query) && (heads == 0 || heads_of(query) % heads != 0))
      refuse("with enable_gqa, the number of the key's heads must divide the query's");
    heads = heads_of(query);
  }
  if (batch) batch = try_broadcast(*batch, leading(query));
  if (!batch)
    refuse("the leading dimensions do not broadcast; for fewer heads of keys pass {.enable_gqa = true}");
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

/// `x` with four dimensions, of which the first stands for all of `samples`.
Tensor with_four_dims(const Tensor& x, const Shape& samples, const Shape& last_three) {
  const Shape shape = join(Shape{samples.numel()}, last_three);
  return x.shape() == shape ? x : x.expand(join(samples, last_three)).reshape(shape);
}

/// The same for a mask, whose dimensions of 1 stay so.
Tensor mask_with_four_dims(const Tensor& mask, const Shape& samples) {
  if (!mask.defined()) return {};
  Shape last_three{1, 1, 1};
  for (int d = 1; d <= std::min(mask.dim(), 3); ++d) last_three[3 - d] = mask.size(-d);
  if (part(mask.shape(), 0, std::max(mask.dim() - 3, 0)).numel() != 1)
    return with_four_dims(mask, samples, last_three);
  return mask.dim() == 4 ? mask : mask.view(join(Shape{1}, last_three));
}

AttentionProblem make_problem(const char* op, const Tensor& query, const Tensor& key, const Tensor& value,
                              const AttentionOptions& options, const Shape& batch) {
  const Shape samples = part(batch, 0, std::max(batch.size() - 1, 0));
  const int64_t heads = batch.empty() ? 1 : batch[batch.size() - 1];
  const int64_t kv_heads = heads == 0 ? 0 : std::max(heads_of(key), heads_of(value));
  const auto as_heads = [&](const Tensor& x, int64_t count) {
    return with_four_dims(autocast_narrow(x), samples, {count, x.size(-2), x.size(-1)});
  };
  const double usual_scale = 1 / std::sqrt(static_cast<double>(std::max<int64_t>(query.size(-1), 1)));
  const int64_t diagonal = options.causal_lower_right ? key.size(-2) - query.size(-2) : 0;
  const bool hides_a_key = (options.is_causal || options.causal_lower_right) && diagonal + 1 < key.size(-2);
  AttentionProblem problem{{.op = op,
                            .scale = options.scale.value_or(usual_scale),
                            .causal = hides_a_key,
                            .diagonal = hides_a_key ? diagonal : 0,
                            .dropout_p = options.dropout_p},
                           as_heads(query, heads),
                           as_heads(key, kv_heads),
                           as_heads(value, kv_heads)};
  check_floating(op, problem.q);
  check_same_dtype_and_device(op, problem.q, problem.k);
  check_same_dtype_and_device(op, problem.q, problem.v);
  problem.addends[0] = mask_with_four_dims(options.bias, samples);
  const bool is_bool = options.attn_mask.defined() && options.attn_mask.dtype() == DType::Bool;
  (is_bool ? problem.allowed : problem.addends[1]) = mask_with_four_dims(options.attn_mask, samples);
  if (options.dropout_p > 0) problem.draw = take_draw(op, query.device());
  return problem;
}

void attention_backward(GradContext& ctx, const AttentionSettings& settings) {
  const AttentionProblem problem{
      settings,     ctx.saved(0), ctx.saved(1), ctx.saved(2), {ctx.saved(3), ctx.saved(4)},
      ctx.saved(5), ctx.saved(6)};
  const AttentionNeeds needs{ctx.needs(0), ctx.needs(1), ctx.needs(2), {ctx.needs(3), ctx.needs(4)}};
  std::optional<AttentionGradients> gradients;
  if (thread_modes.grad) {
    gradients = plain_attention_gradients(problem, ctx.grad(), needs);
  } else if (const Tensor statistics = ctx.saved(7); statistics.defined()) {
    gradients = fused_attention_gradients(problem, statistics, ctx.saved(8), ctx.grad(), needs);
  }
  if (!gradients) gradients = attention_gradients_in_blocks(problem, ctx.grad(), needs);
  int input = 0;
  for (const Tensor& gradient :
       {gradients->q, gradients->k, gradients->v, gradients->addends[0], gradients->addends[1]})
    ctx.give(input++, gradient);
}

Tensor attend_in_linear_memory(AttentionProblem problem) {
  const auto is_learned = [](const Tensor& x) { return x.defined() && x.requires_grad(); };
  const bool for_gradient =
      thread_modes.grad &&
      std::ranges::any_of(std::array{problem.q, problem.k, problem.v, problem.addends[0], problem.addends[1]},
                          is_learned);
  FusedAttended result = attend_fused(problem, for_gradient).value_or(FusedAttended());
  if (!result.out.defined()) {
    // Saving these copies spares the gradient from making them again.
    for (Tensor* x : {&problem.q, &problem.k, &problem.v}) {
      if (!has_even_heads(*x)) *x = x->contiguous();
    }
    result.out = attend_in_blocks(problem);
  }
  const auto& [first, second] = problem.addends;
  return record(
      problem.op, result.out, {problem.q, problem.k, problem.v, first, second},
      {problem.q, problem.k, problem.v, snapshot_of(first), snapshot_of(second), snapshot_of(problem.allowed),
       problem.draw, result.statistics, result.kept_out},
      [settings = AttentionSettings(problem)](GradContext& ctx) { attention_backward(ctx, settings); });
}

}  // namespace

Attended detail::attend(const char* op, const Tensor& query, const Tensor& key, const Tensor& value,
                        const AttentionOptions& options, bool need_weights) {
  const Shape batch = check_shapes(op, query, key, value, options.enable_gqa);
  const Shape scores_shape = join(batch, {query.size(-2), key.size(-2)});
  check_options(op, options, query, scores_shape);
  const AttentionProblem problem = make_problem(op, query, key, value, options, batch);
  const bool is_empty = problem.q.numel() == 0 || problem.k.numel() == 0 || problem.v.numel() == 0;
  const Attended result =
      need_weights || is_empty ? attend_plainly(problem) : Attended{attend_in_linear_memory(problem), {}};
  const Shape out_shape = join(batch, {query.size(-2), value.size(-1)});
  return {result.output.shape() == out_shape ? result.output : result.output.reshape(out_shape),
          need_weights ? result.weights.view(scores_shape) : Tensor()};
}

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  return attend("scaled_dot_product_attention", query, key, value, options, false).output;
}

}  // namespace lockstep
