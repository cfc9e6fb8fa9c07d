// A language model's head and loss together. The logits are its largest array, so they are made a piece at a
// time, and each piece is overwritten by its gradient and multiplied out at once.
//
// That needs the losses' own gradients. For a sum they are all equal, so the forward does the whole work and
// the backward only scales it. For separate losses the backward makes the logits again. So it does in f16
// with class weights, which may be of any size: there, only the loss scale keeps the gradient within range.

#include <algorithm>

#include <lockstep/core/autograd/node.h>
#include <lockstep/core/autograd/sum.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/autocast.h>
#include <lockstep/core/ops/cross_entropy.h>
#include <lockstep/core/ops/matmul.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep::detail {
namespace {

constexpr const char* kLinearLoss = "linear_cross_entropy";
/// No loss scale is known in the forward, so this lifts small probabilities clear of f16's subnormals.
constexpr double kLift = 16;

struct HeadAndLoss {
  LinearArguments layer;
  Tensor target;
  Tensor class_weight;
  CrossEntropySettings settings;
};

/// Of the input, the weight and the bias, in the compute type.
using HeadGradients = std::array<Tensor, 3>;

/// Each piece reads and writes the weight's whole gradient, so it has enough rows to outweigh that.
int64_t rows_per_piece(int64_t rows, int64_t classes, Device device) {
  const int64_t least = kernels::CrossEntropyGrad::rows_for_a_product(classes, device);
  const int64_t pieces = std::max<int64_t>(rows / least, 1);
  return std::min(rows, kernels::round_up(kernels::ceil_div(rows, pieces), 64));
}

/// Returns the items' losses, and fills in the gradients that are `needed`, for losses whose own are `factor`
/// times `dlosses`, or times 1.
ItemLosses run_in_pieces(const HeadAndLoss& head, const std::array<bool, 3>& needed, const Tensor& dlosses,
                         double factor, HeadGradients& gradients) {
  const ModeGuard modes({.grad = false, .internal = true, .tf32 = thread_modes.tf32});
  const auto& [input, weight, bias] = head.layer;
  const Device device = input.device();
  const DType wide = kernels::compute_dtype(input.dtype());
  const int64_t rows = input.size(0);
  const int64_t step = rows_per_piece(rows, weight.size(0), device);
  const CrossEntropyTargets targets(head.target, head.class_weight, input.dtype());
  const Tensor room = allocate_padded_logits(kLinearLoss, {step, weight.size(0)}, input.dtype(), device);
  const Tensor statistics = allocate_row_statistics(kLinearLoss, step, input.dtype(), device);
  ItemLosses items{allocate(kLinearLoss, rows, wide, device), allocate(kLinearLoss, rows, wide, device)};
  // With their padding the rows are contiguous, and are summed for the bias without a copy.
  const Tensor padded = make_view(room, {step, room.strides()[0]}, room.strides());
  if (needed[2]) copy_into(padded.slice(1, room.size(1)), 0, kLinearLoss);
  if (needed[0]) gradients[0] = allocate(kLinearLoss, input.shape(), wide, device);
  if (needed[1]) gradients[1] = allocate(kLinearLoss, weight.shape(), wide, device);

  for (int64_t first = 0; first < rows; first += step) {
    const auto piece = [&](const Tensor& x) { return x.defined() ? x.slice(0, first, first + step) : x; };
    const Tensor logits = room.slice(0, 0, rows - first);
    multiply_into(kLinearLoss, logits, {piece(input)}, {weight, true}, {.bias = bias});
    kernels::CrossEntropy forward = targets.call(kLinearLoss, logits, head.settings, first);
    forward.statistics = data(statistics);
    forward.losses = data(piece(items.losses));
    forward.label_weights = data(piece(items.label_weights));
    if (needed == std::array<bool, 3>{}) {
      kernels::dispatch(kLinearLoss, device, forward);
      continue;
    }
    kernels::dispatch(kLinearLoss, device,
                      kernels::CrossEntropyGrad{.forward = forward,
                                                .dlosses = data(piece(dlosses)),
                                                .dlogits = data(logits),
                                                .row_stride = room.strides()[0],
                                                .factor = factor,
                                                .runs_forward = true});
    if (needed[0]) multiply_into(kLinearLoss, piece(gradients[0]), {logits}, {weight});
    if (needed[1])
      multiply_into(kLinearLoss, gradients[1], {logits, true}, {piece(input)}, {.accumulate = first > 0});
    if (!needed[2]) continue;
    const Tensor sums =
        sum_to(padded.slice(0, 0, logits.size(0)), {padded.size(1)}).slice(0, 0, logits.size(1));
    gradients[2] = first == 0 ? sums : gradients[2] + sums;
  }
  kernels::raise_known_fault(device);
  return items;
}

HeadGradients plain_head_gradients(const HeadAndLoss& head, const Tensor& dlosses) {
  const LinearArguments& layer = head.layer;
  const Tensor dlogits =
      plain_cross_entropy_gradient(layer.apply(kLinearLoss), head.target, head.class_weight,
                                   dlosses.expand(layer.input.size(0)), head.settings);
  const Tensor narrow = dlogits.to(layer.input.dtype());
  return {product(kLinearLoss, {narrow}, {layer.weight}), product(kLinearLoss, {narrow, true}, {layer.input}),
          dlogits};
}

/// `autocast` is the forward's. With `is_ready`, that has saved the gradients of the losses' sum.
void linear_loss_backward(GradContext& ctx, const CrossEntropySettings& settings, DType autocast,
                          bool is_ready) {
  enum { kHeadInput, kHeadWeight, kHeadBias, kTargets, kClassWeights, kFirstGradient };
  HeadGradients gradients;
  if (is_ready && !thread_modes.grad) {
    const Tensor factor = ctx.grad() / kLift;
    for (const int i : {0, 1, 2}) {
      if (ctx.needs(i)) ctx.give(i, ctx.saved(kFirstGradient + i) * factor);
    }
    return;
  }
  const std::array saved{ctx.saved(kHeadInput), ctx.saved(kHeadWeight), ctx.saved(kHeadBias)};
  const auto narrowed = [&] {
    const ModeGuard modes({.grad = thread_modes.grad, .autocast = autocast, .internal = true});
    return LinearArguments(kLinearLoss, saved[0], saved[1], saved[2]);
  };
  const HeadAndLoss head{narrowed(), ctx.saved(kTargets), ctx.saved(kClassWeights), settings};
  if (thread_modes.grad) {
    gradients = plain_head_gradients(head, ctx.grad());
  } else {
    const Tensor dlosses = ctx.grad().expand(head.layer.input.size(0)).contiguous();
    run_in_pieces(head, {ctx.needs(0), ctx.needs(1), ctx.needs(2)}, dlosses, 1, gradients);
  }
  for (const int i : {0, 1, 2}) ctx.give(i, gradients[i]);
}

}  // namespace

// The node's inputs are the arguments themselves and not their 16-bit copies, so no gradient is rounded.
ItemLosses linear_item_cross_entropy(const Tensor& input, const Tensor& linear_weight, const Tensor& bias,
                                     const Tensor& target, const Tensor& weight,
                                     const CrossEntropySettings& settings, bool summed) {
  const bool is_ready = summed && !(weight.defined() && autocast_narrowed(input.dtype()) == DType::F16);
  const auto is_due = [&](const Tensor& x) {
    return is_ready && thread_modes.grad && x.defined() && x.requires_grad();
  };
  const std::array needed{is_due(input), is_due(linear_weight), is_due(bias)};
  HeadGradients gradients;
  ItemLosses items;
  {
    const ModeGuard modes(
        {.grad = false, .autocast = thread_modes.autocast, .internal = true, .tf32 = thread_modes.tf32});
    items = run_in_pieces({{kLinearLoss, input, linear_weight, bias}, target, weight, settings}, needed, {},
                          kLift, gradients);
    if (summed) items.losses = items.losses.sum();
  }
  record(kLinearLoss, items.losses, {input, linear_weight, bias},
         {input, linear_weight, bias, target, weight, gradients[0], gradients[1], gradients[2]},
         [settings, is_ready, autocast = thread_modes.autocast](GradContext& ctx) {
           linear_loss_backward(ctx, settings, autocast, is_ready);
         });
  return items;
}

}  // namespace lockstep::detail
