#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/ops/cross_entropy.h>
#include <lockstep/core/ops/fused.h>
#include <lockstep/core/ops/math.h>
#include <lockstep/core/softmax.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/calls/cross_entropy.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep::detail {
namespace {

constexpr const char* kOp = "cross_entropy";
enum SavedValue { kLogits, kTarget, kWeight, kStatistics };

Tensor classes_last(const Tensor& x) {
  Dims order{0};
  for (int d = 2; d < x.dim(); ++d) order.push_back(d);
  return x.dim() == 2 ? x : x.permute(join(order, 1));
}

Tensor classes_second(const Tensor& x) {
  Dims order{0, x.dim() - 1};
  for (int d = 1; d < x.dim() - 1; ++d) order.push_back(d);
  return x.dim() == 2 ? x : x.permute(order);
}

/// A copy that this needs lasts for one launch, and is not saved.
Tensor as_rows(const Tensor& logits) {
  const auto modes = plain_modes();
  return classes_last(logits).contiguous();
}

Tensor fused_gradient(const GradContext& ctx, const CrossEntropySettings& settings) {
  const Tensor logits = as_rows(ctx.saved(kLogits));
  const CrossEntropyTargets targets(ctx.saved(kTarget), ctx.saved(kWeight), logits.dtype());
  const Tensor g = ctx.grad().contiguous();
  const Tensor dx = allocate_padded_logits("backward", logits.shape(), logits.dtype(), g.device());
  kernels::CrossEntropyGrad call{.forward = targets.call(kOp, logits, settings),
                                 .dlosses = data(g),
                                 .dlogits = data(dx),
                                 .row_stride = dx.strides()[dx.dim() - 2]};
  call.forward.statistics = data(ctx.saved(kStatistics));
  kernels::dispatch("backward", g.device(), call);
  return classes_second(dx);
}

Tensor plain_gradient(const GradContext& ctx, const CrossEntropySettings& settings) {
  return plain_cross_entropy_gradient(ctx.saved(kLogits), ctx.saved(kTarget), ctx.saved(kWeight), ctx.grad(),
                                      settings);
}

}  // namespace

CrossEntropyTargets::CrossEntropyTargets(const Tensor& given_target, const Tensor& given_weight,
                                         DType logits_dtype) {
  const auto modes = plain_modes();
  const DType wide = kernels::compute_dtype(logits_dtype);
  const bool soft = is_floating_point(given_target.dtype());
  target = (soft ? classes_last(given_target).to(wide) : given_target.to(DType::I64)).contiguous();
  if (given_weight.defined()) weight = given_weight.to(wide).contiguous();
}

kernels::CrossEntropy CrossEntropyTargets::call(const char* op, const Tensor& logits,
                                                const CrossEntropySettings& settings, int64_t first) const {
  const bool soft = is_floating_point(target.dtype());
  const int64_t classes = logits.size(-1);
  return {.dtype = logits.dtype(),
          .rows = logits.numel() / classes,
          .classes = {.size = classes, .op = op, .fault = kernels::runtime(logits.device()).fault()},
          .ignore_index = settings.ignore_index,
          .smoothing = settings.smoothing,
          .logits = data(logits),
          .row_stride = logits.dim() == 2 && logits.size(0) > 1 ? logits.strides()[0] : classes,
          .labels = soft ? nullptr : data<int64_t>(target) + first,
          .probabilities = soft ? kernels::advance(data(target), target.dtype(), first * classes) : nullptr,
          .weight = data(weight)};
}

Tensor allocate_padded_logits(const char* op, const Shape& shape, DType dtype, Device device) {
  Shape padded = shape;
  int64_t& classes = padded[shape.size() - 1];
  classes = kernels::CrossEntropyGrad::padded_stride(classes, dtype, device);
  const Tensor room = allocate(op, padded, dtype, device);
  return padded == shape ? room : make_view(room, shape, room.strides());
}

Tensor allocate_row_statistics(const char* op, int64_t rows, DType dtype, Device device) {
  return allocate(op, {rows, sizeof(kernels::RowStatistics<float>) / sizeof(float)},
                  kernels::compute_dtype(dtype), device);
}

Tensor plain_cross_entropy_gradient(const Tensor& logits, const Tensor& target, const Tensor& weight,
                                    const Tensor& dlosses, const CrossEntropySettings& settings) {
  Tensor x = widened(kOp, classes_last(logits));
  Tensor g = dlosses.unsqueeze(-1);
  Tensor shares = target;
  const int64_t classes = x.size(-1);
  if (is_floating_point(shares.dtype())) {
    shares = classes_last(shares);
  } else {
    const Tensor labels = shares.to(DType::I64).unsqueeze(-1);
    const Tensor counts = labels != settings.ignore_index;
    x = where(counts, x, 0);
    g = where(counts, g, 0);
    shares = labels == arange(0, classes, 1, {.device = x.device()});
  }
  shares =
      shares.to(x.dtype()) * (1 - settings.smoothing) + settings.smoothing / static_cast<double>(classes);
  if (weight.defined()) shares = shares * weight.to(x.dtype());
  return classes_second(g * (softmax(x, -1) * shares.sum(-1, true) - shares));
}

ItemLosses item_cross_entropy(const Tensor& logits, const Tensor& target, const Tensor& weight,
                              const CrossEntropySettings& settings) {
  const Tensor rows = as_rows(logits);
  const CrossEntropyTargets targets(target, weight, logits.dtype());
  const Shape items = part(rows.shape(), 0, logits.dim() - 1);
  const auto per_item = [&] {
    return allocate(kOp, items, kernels::compute_dtype(logits.dtype()), logits.device());
  };
  const Tensor statistics = allocate_row_statistics(kOp, items.numel(), logits.dtype(), logits.device());
  ItemLosses result{per_item(), per_item()};
  kernels::CrossEntropy call = targets.call(kOp, rows, settings);
  call.statistics = data(statistics);
  call.losses = data(result.losses);
  call.label_weights = data(result.label_weights);
  kernels::dispatch(kOp, logits.device(), call);
  kernels::raise_known_fault(logits.device());
  record(kOp, result.losses, {logits}, {logits, target, weight, statistics}, [settings](GradContext& ctx) {
    ctx.give(0, fused_or_plain<kernels::CrossEntropyGrad>(ctx.grad().device(), fused_gradient, plain_gradient,
                                                          ctx, settings));
  });
  return result;
}

}  // namespace lockstep::detail
