#include <algorithm>
#include <array>
#include <cmath>

#include <lockstep/core/activations.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/matmul.h>
#include <lockstep/core/ops/cross_entropy.h>
#include <lockstep/core/ops/indexing.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/ops/matmul.h>
#include <lockstep/core/softmax.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/reduce.h>
#include <lockstep/nn/loss.h>

namespace lockstep {

using namespace detail;

namespace {

void check_reduction(const char* op, Reduction reduction) {
  if (reduction == Reduction::BatchMean) fail(op, ": BatchMean is only for kl_div; use Mean or Sum");
}

Tensor reduced(const Tensor& losses, Reduction reduction) {
  if (reduction == Reduction::None) return losses;
  return reduction == Reduction::Sum || losses.numel() == 0 ? losses.sum() : losses.mean();
}

/// [classes] as [classes, 1, ...], to broadcast along dimension 1 of `logits`.
Tensor along_classes(const Tensor& weight, const Tensor& logits) {
  Shape shape = part(logits.shape(), 1, logits.dim());
  std::fill(shape.begin() + 1, shape.end(), 1);
  return weight.view(shape);
}

Tensor against_probabilities(const Tensor& log_probs, const Tensor& target,
                             const CrossEntropyOptions& options) {
  const double smoothing = options.label_smoothing;
  Tensor shares = target.to(promote(target.dtype(), log_probs.dtype()));
  if (smoothing > 0) shares = shares * (1 - smoothing) + smoothing / static_cast<double>(log_probs.size(1));
  if (options.weight.defined()) shares = shares * along_classes(options.weight, log_probs);
  return reduced(-(shares * log_probs).sum(1), options.reduction);
}

Tensor against_labels(const char* op, const Tensor& log_probs, const Tensor& target,
                      const CrossEntropyOptions& options) {
  const Tensor counts = target != options.ignore_index;
  const Tensor labels = where(counts, target.to(DType::I64), 0);
  Tensor losses = -gather(op, log_probs, 1, labels.unsqueeze(1)).squeeze(1);
  Tensor item_weights = counts;
  if (options.weight.defined()) {
    item_weights = counts * gather(op, options.weight, 0, labels.flatten()).view(labels.shape());
    losses = losses * item_weights;
  }
  if (const double smoothing = options.label_smoothing; smoothing > 0) {
    const Tensor all_classes =
        options.weight.defined() ? log_probs * along_classes(options.weight, log_probs) : log_probs;
    losses = losses * (1 - smoothing) - all_classes.mean(1) * smoothing;
  }
  losses = where(counts, losses, 0);
  if (options.reduction != Reduction::Mean) return reduced(losses, options.reduction);
  return div_or_zero(losses.sum(), item_weights.sum());
}

/// The fused kernels differentiate the logits alone.
bool can_fuse(DType logits_dtype, const Tensor& target, const Tensor& weight) {
  const bool learned = target.requires_grad() || (weight.defined() && weight.requires_grad());
  const bool wider_target = target.dtype() == DType::F64 && logits_dtype != DType::F64;
  return !(learned && thread_modes.grad) && !wider_target;
}

/// The input in the type that a loss against `target` is computed in.
Tensor wide_input(const char* op, const Tensor& input, const Tensor& target) {
  check_shape(op, "the target", target, input.shape());
  check_same_device(op, input, target);
  check_floating(op, input);
  return input.to(promote(kernels::compute_dtype(input.dtype()), target.dtype()));
}

/// Half the squared difference up to `bend`, and then its tangent; all divided by `divisor`.
Tensor bent_loss(const char* op, const Tensor& input, const Tensor& target, double bend, double divisor,
                 Reduction reduction) {
  check_reduction(op, reduction);
  const Tensor difference = wide_input(op, input, target) - target;
  if (bend == 0) return reduced(abs(difference), reduction);
  const Tensor near = clamp(difference, -bend, bend);
  return reduced(near / divisor * (difference - 0.5 * near), reduction);
}

}  // namespace

Tensor mse_loss(const Tensor& input, const Tensor& target, const MseLossOptions& options) {
  check_reduction("mse_loss", options.reduction);
  check_shape("mse_loss", "the target", target, input.shape());
  check_same_device("mse_loss", input, target);
  check_floating("mse_loss", input);
  const DType dtype = promote(kernels::compute_dtype(input.dtype()), target.dtype());
  const Tensor difference = record("mse_loss", map<formula::Sub>("mse_loss", {input, target}, dtype),
                                   {input, target}, {}, [](GradContext& ctx) {
                                     ctx.give(0, ctx.grad());
                                     if (ctx.needs(1)) ctx.give(1, -ctx.grad());
                                   });
  if (options.reduction == Reduction::None) return square(difference);
  const auto count =
      static_cast<double>(options.reduction == Reduction::Mean ? std::max<int64_t>(input.numel(), 1) : 1);
  const Tensor loss = reduce("mse_loss", kernels::Reduce::Op::SumOfSquares, difference,
                             Axes("mse_loss", input.shape(), {}), false, dtype, count);
  // Only a higher derivative goes through the difference's own node.
  return record("mse_loss", loss, {input, target}, {difference},
                [count, dtypes = std::array{input.dtype(), target.dtype()}](GradContext& ctx) {
                  for (const int i : {0, 1}) {
                    if (ctx.needs(i))
                      ctx.give(
                          i, scaled_product(ctx.grad(), ctx.saved(0), (i == 0 ? 2 : -2) / count, dtypes[i]));
                  }
                });
}

Tensor l1_loss(const Tensor& input, const Tensor& target, const L1LossOptions& options) {
  return bent_loss("l1_loss", input, target, 0, 1, options.reduction);
}

Tensor smooth_l1_loss(const Tensor& input, const Tensor& target, const SmoothL1LossOptions& options) {
  if (!(options.beta >= 0) || std::isinf(options.beta))
    fail("smooth_l1_loss: beta must be finite and not negative, got ", options.beta);
  return bent_loss("smooth_l1_loss", input, target, options.beta, options.beta, options.reduction);
}

Tensor huber_loss(const Tensor& input, const Tensor& target, const HuberLossOptions& options) {
  if (!(options.delta > 0)) fail("huber_loss: delta must be positive, got ", options.delta);
  return bent_loss("huber_loss", input, target, options.delta, 1, options.reduction);
}

Tensor kl_div(const Tensor& input, const Tensor& target, const KLDivOptions& options) {
  const Tensor log_q = wide_input("kl_div", input, target);
  const Tensor given = target.to(log_q.dtype());
  const Tensor p = options.log_target ? exp(given) : given;
  // Logarithms of 0 are left out before the product, so that they reach no gradient either.
  const Tensor is_absent = p == 0;
  const Tensor log_p = options.log_target ? given : log(where(is_absent, 1, p));
  const Tensor losses = p * where(is_absent, 0, log_p - log_q);
  if (options.reduction != Reduction::BatchMean) return reduced(losses, options.reduction);
  return losses.sum() / std::max<int64_t>(input.dim() > 0 ? input.size(0) : 1, 1);
}

Tensor nll_loss(const Tensor& input, const Tensor& target, const NllLossOptions& options) {
  const char* op = "nll_loss";
  check_reduction(op, options.reduction);
  if (input.dim() == 1 && target.dim() == 0)
    return nll_loss(input.unsqueeze(0), target.unsqueeze(0), options).squeeze();
  const bool are_labels = !is_floating_point(target.dtype()) && target.dtype() != DType::Bool;
  if (input.dim() < 2 || !are_labels ||
      target.shape() != join(input.size(0), part(input.shape(), 2, input.dim()))) {
    fail(op, ": an input of [N, C, ...] needs integer labels of [N, ...], got ", input.shape(), " and ",
         target.dtype(), " of ", target.shape());
  }
  check_same_device(op, input, target);
  check_same_device(op, input, options.weight);
  check_shape(op, "the weight", options.weight, input.size(1));
  const Tensor log_probs = widened(op, input);
  return against_labels(op, log_probs, target,
                        {options.weight.defined() ? options.weight.to(log_probs.dtype()) : Tensor(),
                         options.ignore_index, options.reduction});
}

Tensor cross_entropy(const Tensor& logits, const Tensor& target, const CrossEntropyOptions& options) {
  const char* op = "cross_entropy";
  check_reduction(op, options.reduction);
  if (logits.dim() == 0) fail(op, ": the logits must be [C], [N, C] or [N, C, ...], got []");
  const int class_dim = logits.dim() == 1 ? 0 : 1;
  const bool soft = is_floating_point(target.dtype());
  const Shape label_shape =
      join(part(logits.shape(), 0, class_dim), part(logits.shape(), class_dim + 1, logits.dim()));
  if (target.shape() != (soft ? logits.shape() : label_shape) || target.dtype() == DType::Bool) {
    fail(op, ": logits of ", logits.shape(), " need integer labels of ", label_shape, " or probabilities of ",
         logits.shape(), ", got ", target.dtype(), " of ", target.shape());
  }
  if (class_dim == 0) return cross_entropy(logits.unsqueeze(0), target.unsqueeze(0), options).squeeze();
  check_same_device(op, logits, target);
  check_same_device(op, logits, options.weight);
  check_shape(op, "the weight", options.weight, logits.size(1));
  check_probability(op, "label_smoothing", options.label_smoothing);
  check_floating(op, logits);
  if (logits.numel() > 0 && can_fuse(logits.dtype(), target, options.weight)) {
    const ItemLosses items =
        item_cross_entropy(logits, target, options.weight, {options.ignore_index, options.label_smoothing});
    if (soft || options.reduction != Reduction::Mean) return reduced(items.losses, options.reduction);
    return div_or_zero(items.losses.sum(), items.label_weights.sum());
  }
  const Tensor log_probs = log_softmax(widened(op, logits), 1);
  CrossEntropyOptions wide = options;
  if (wide.weight.defined()) wide.weight = wide.weight.to(log_probs.dtype());
  return soft ? against_probabilities(log_probs, target, wide) : against_labels(op, log_probs, target, wide);
}

Tensor linear_cross_entropy(const Tensor& input, const Tensor& linear_weight, const Tensor& target,
                            const CrossEntropyOptions& options, const Tensor& linear_bias) {
  const char* op = "linear_cross_entropy";
  check_reduction(op, options.reduction);
  check_linear(op, input, linear_weight, linear_bias);
  const Shape items = part(input.shape(), 0, input.dim() - 1);
  const int64_t classes = linear_weight.size(0);
  const bool soft = is_floating_point(target.dtype());
  if (target.shape() != (soft ? join(items, classes) : items) || target.dtype() == DType::Bool) {
    fail(op, ": an input of ", input.shape(), " needs integer labels of ", items, " or probabilities of ",
         join(items, classes), ", got ", target.dtype(), " of ", target.shape());
  }
  check_same_device(op, input, target);
  check_same_device(op, input, options.weight);
  check_shape(op, "the weight", options.weight, classes);
  check_probability(op, "label_smoothing", options.label_smoothing);

  const Tensor rows = input.reshape({items.numel(), input.size(-1)});
  const Tensor targets = target.reshape(soft ? Shape{items.numel(), classes} : Shape{items.numel()});
  const bool summed = options.reduction != Reduction::None;
  if (input.numel() == 0 || classes == 0 || !can_fuse(input.dtype(), target, options.weight)) {
    const Tensor loss = cross_entropy(linear(rows, linear_weight, linear_bias), targets, options);
    return summed ? loss : loss.view(items);
  }
  const auto [losses, label_weights] =
      linear_item_cross_entropy(rows, linear_weight, linear_bias, targets, options.weight,
                                {options.ignore_index, options.label_smoothing}, summed);
  if (options.reduction != Reduction::Mean) return summed ? losses : losses.view(items);
  return soft ? losses / items.numel() : div_or_zero(losses, label_weights.sum());
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        const BceWithLogitsOptions& options) {
  const char* op = "binary_cross_entropy_with_logits";
  check_reduction(op, options.reduction);
  check_shape(op, "the target", target, logits.shape());
  check_same_device(op, logits, target);
  for (const Tensor* weight : {&options.weight, &options.pos_weight}) {
    if (weight->defined() && !broadcasts_to(weight->shape(), logits.shape()))
      fail(op, ": cannot broadcast a weight of ", weight->shape(), " to ", logits.shape());
  }
  const Tensor x = widened(op, logits);
  const Tensor positive = target.to(promote(target.dtype(), x.dtype()));
  const Tensor losses =
      (options.pos_weight.defined() ? positive * options.pos_weight : positive) * softplus(-x) +
      (1 - positive) * softplus(x);
  return reduced(options.weight.defined() ? losses * options.weight : losses, options.reduction);
}

}  // namespace lockstep
