#include <algorithm>

#include <lockstep/core/ops/attention_softmax.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/kernels/calls/attention.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep::detail {
namespace {

/// A block's bias or mask as the kernel takes it: with dense rows, and still broadcast in the other
/// dimensions.
struct BlockRows {
  Tensor dense;
  Shape strides = {0, 0, 0, 0};

  BlockRows(const Tensor& given, const ScoreBlock& block, DType dtype) {
    if (!given.defined()) return;
    const Tensor values = block.of(given);
    Shape shape = block.shape;
    for (int d = 0; d < 3; ++d) shape[d] = values.strides()[d] == 0 ? 1 : values.size(d);
    dense = make_view(values, shape, broadcast_strides(values, block.shape));
    if (dense.dtype() != dtype || (dense.strides()[3] != 1 && shape[3] > 1)) {
      const Tensor copy = allocate("attention", shape, dtype, given.device());
      copy_into(copy, dense);
      dense = copy;
    }
    strides = broadcast_strides(dense, block.shape);
  }
};

}  // namespace

Tensor ScoreBlock::of(const Tensor& x) const {
  Shape sizes = x.shape();
  int64_t offset = 0;
  for (int d = 0; d < x.dim(); ++d) {
    if (sizes[d] == 1) continue;
    sizes[d] = shape[d];
    offset += start[d] * x.strides()[d];
  }
  return make_view(x, sizes, x.strides(), offset);
}

AttentionWeights attention_softmax(const AttentionProblem& problem, const ScoreBlock& block,
                                   const Tensor& scores, DType dtype) {
  const Tensor weights = allocate(problem.op, scores.shape(), dtype, scores.device());
  const bool drops = problem.draw.defined();
  const Tensor dropped = drops ? allocate(problem.op, scores.shape(), dtype, scores.device()) : weights;
  if (scores.numel() == 0) return {weights, dropped};

  const BlockRows first(problem.addends[0], block, scores.dtype());
  const BlockRows second(problem.addends[1], block, scores.dtype());
  const BlockRows allowed(problem.allowed, block, DType::Bool);
  // Dropout decides by a score's place among all of them.
  const Shape places = drops ? kernels::contiguous_strides(problem.scores_shape()) : Shape{0, 0, 0, 0};
  int64_t first_place = 0;
  for (int d = 0; d < 4; ++d) first_place += block.start[d] * places[d];
  kernels::dispatch(
      problem.op, scores.device(),
      kernels::AttentionSoftmax{
          .dtype = dtype,
          .queries = block.shape[2],
          .keys = block.shape[3],
          .scale = problem.scale,
          .causal = problem.causal,
          .diagonal = problem.diagonal + block.start[2] - block.start[3],
          .scores = data(scores),
          .addends = {data(first.dense), data(second.dense)},
          .allowed = data<uint8_t>(allowed.dense),
          .rows = {part(block.shape, 0, 3), {&first.strides, &second.strides, &allowed.strides, &places}},
          .weights = data(weights),
          .dropout = {data<kernels::RandomState>(problem.draw), problem.dropout_p},
          .dropout_start = first_place,
          .dropped = drops ? data(dropped) : nullptr});
  return {weights, dropped};
}

ScoreGradients attention_softmax_gradient(const AttentionSettings& settings, const AttentionWeights& forward,
                                          const Tensor& dropped_gradient, bool with_addends) {
  const Tensor& g = dropped_gradient;
  const DType dtype = forward.weights.dtype();
  const Tensor dscores = allocate(settings.op, g.shape(), dtype, g.device());
  const bool is_separate = with_addends && (settings.scale != 1 || dtype != g.dtype());
  const Tensor daddends = is_separate ? allocate(settings.op, g.shape(), g.dtype(), g.device()) : Tensor();
  if (g.numel() > 0) {
    kernels::dispatch(settings.op, g.device(),
                      kernels::AttentionSoftmaxGrad{.dtype = dtype,
                                                    .rows = g.numel() / g.size(-1),
                                                    .keys = g.size(-1),
                                                    .scale = settings.scale,
                                                    .weights = data(forward.weights),
                                                    .dropped = data(forward.dropped),
                                                    .dy = data(g),
                                                    .dscores = data(dscores),
                                                    .daddends = data(daddends)});
  }
  return {dscores, with_addends && !is_separate ? dscores : daddends};
}

}  // namespace lockstep::detail
