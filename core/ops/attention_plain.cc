#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/attention_plain.h>
#include <lockstep/core/ops/attention_softmax.h>
#include <lockstep/core/ops/fused.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/ops/matmul.h>
#include <lockstep/kernels/calls/attention.h>

namespace lockstep::detail {
namespace {

/// Autocast is off. TF32 holds every 16-bit value, so for such inputs a GPU may use its tensor cores.
ModeGuard wide_modes(const AttentionProblem& problem) {
  Modes modes = thread_modes;
  modes.autocast = DType::F32;
  modes.tf32 = modes.tf32 || problem.q.dtype() != kernels::compute_dtype(problem.q.dtype());
  return ModeGuard(modes);
}

/// One matrix for each head of the keys. The heads that share it become more rows.
Tensor wide_matrices(const AttentionProblem& problem, const Tensor& x) {
  const int64_t heads = problem.k.size(1);
  const int64_t group = heads == 0 ? 0 : x.size(1) / heads;
  return widened(problem.op, x).reshape({x.size(0) * heads, group * x.size(2), x.size(3)});
}

/// The formula of `kernels::AttentionSoftmaxGrad`, for the addends.
Tensor softmax_gradient_in_ops(const AttentionWeights& forward, const Tensor& g) {
  const Tensor pulls = g * forward.dropped;
  return pulls - forward.weights * pulls.sum(-1, true);
}

void softmax_backward(GradContext& ctx, const AttentionSettings& settings) {
  const AttentionWeights forward{ctx.saved(0), ctx.saved(1)};
  const ScoreGradients gradients = fused_or_plain<kernels::AttentionSoftmaxGrad>(
      ctx.grad().device(),
      [&] {
        return attention_softmax_gradient(settings, forward, ctx.grad().contiguous(),
                                          ctx.needs(1) || ctx.needs(2));
      },
      [&] {
        const Tensor daddends = softmax_gradient_in_ops(forward, ctx.grad());
        return ScoreGradients{daddends * settings.scale, daddends};
      });
  ctx.give(0, gradients.scores);
  ctx.give(1, gradients.addends);
  ctx.give(2, gradients.addends);
}

AttentionWeights recorded_weights(const AttentionProblem& problem, const Tensor& q, const Tensor& k) {
  const Tensor scores = product(problem.op, {q}, {k, true}).view(problem.scores_shape());
  AttentionWeights result =
      attention_softmax(problem, {{0, 0, 0, 0}, scores.shape()}, scores, scores.dtype());
  const auto record_as_softmax = [&](const Tensor& output) {
    record(problem.op, output, {scores, problem.addends[0], problem.addends[1]}, {result.weights, output},
           [settings = AttentionSettings(problem)](GradContext& ctx) { softmax_backward(ctx, settings); });
  };
  // With dropout, only a higher derivative goes through the weights' own node.
  record_as_softmax(result.weights);
  if (problem.draw.defined()) record_as_softmax(result.dropped);
  return result;
}

}  // namespace

Attended attend_plainly(const AttentionProblem& problem) {
  const auto modes = wide_modes(problem);
  const Tensor weights =
      recorded_weights(problem, wide_matrices(problem, problem.q), wide_matrices(problem, problem.k)).dropped;
  const Tensor out =
      product(problem.op, {wide_matrices(problem, weights)}, {wide_matrices(problem, problem.v)});
  return {out.view(problem.out_shape()).to(problem.q.dtype()), weights.to(problem.q.dtype())};
}

AttentionGradients plain_attention_gradients(const AttentionProblem& problem, const Tensor& g,
                                             const AttentionNeeds& needs) {
  const auto modes = wide_modes(problem);
  const char* op = problem.op;
  const Tensor q = wide_matrices(problem, problem.q);
  const Tensor k = wide_matrices(problem, problem.k);
  const Tensor dout = wide_matrices(problem, g);
  const AttentionWeights forward = recorded_weights(problem, q, k);
  const Tensor dweights = product(op, {dout}, {wide_matrices(problem, problem.v), true});
  const Tensor daddends = softmax_gradient_in_ops(forward, dweights.view(problem.scores_shape()));
  const Tensor dscores = wide_matrices(problem, daddends * problem.scale);
  AttentionGradients gradients{.addends = {daddends, daddends}};
  if (needs.q) gradients.q = product(op, {dscores}, {k}).view(problem.q.shape());
  if (needs.k) gradients.k = product(op, {dscores, true}, {q}).view(problem.k.shape());
  if (needs.v)
    gradients.v =
        product(op, {wide_matrices(problem, forward.dropped), true}, {dout}).view(problem.v.shape());
  return gradients;
}

}  // namespace lockstep::detail
