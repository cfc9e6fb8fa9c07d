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

struct Settings {
  int64_t ignore_index;
  double smoothing;
};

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

/// The arguments as the kernels take them. Any copy that this needs lasts for one launch, and is not saved.
struct Rows {
  Tensor logits;
  Tensor target;
  Tensor weight;

  Rows(const Tensor& given_logits, const Tensor& given_target, const Tensor& given_weight) {
    const auto modes = plain_modes();
    const DType wide = kernels::compute_dtype(given_logits.dtype());
    logits = classes_last(given_logits).contiguous();
    const bool soft = is_floating_point(given_target.dtype());
    target = (soft ? classes_last(given_target).to(wide) : given_target.to(DType::I64)).contiguous();
    if (given_weight.defined()) weight = given_weight.to(wide).contiguous();
  }

  kernels::CrossEntropy call(const Settings& settings, const Tensor& statistics) const {
    const bool soft = is_floating_point(target.dtype());
    return {
        .dtype = logits.dtype(),
        .rows = logits.numel() / logits.size(-1),
        .classes = {.size = logits.size(-1), .op = kOp, .fault = kernels::runtime(logits.device()).fault()},
        .ignore_index = settings.ignore_index,
        .smoothing = settings.smoothing,
        .logits = data(logits),
        .labels = soft ? nullptr : data<int64_t>(target),
        .probabilities = soft ? data(target) : nullptr,
        .weight = data(weight),
        .statistics = data(statistics)};
  }
};

Tensor fused_gradient(const GradContext& ctx, const Settings& settings) {
  const Rows rows(ctx.saved(kLogits), ctx.saved(kTarget), ctx.saved(kWeight));
  const Tensor g = ctx.grad().contiguous();
  Tensor dx = allocate("backward", rows.logits.shape(), rows.logits.dtype(), g.device());
  kernels::dispatch(
      "backward", g.device(),
      kernels::CrossEntropyGrad{
          .forward = rows.call(settings, ctx.saved(kStatistics)), .dlosses = data(g), .dlogits = data(dx)});
  return dx;
}

/// The same in plain ops, which can be differentiated again.
Tensor plain_gradient(const GradContext& ctx, const Settings& settings) {
  Tensor x = widened(kOp, classes_last(ctx.saved(kLogits)));
  Tensor g = ctx.grad().unsqueeze(-1);
  Tensor shares = ctx.saved(kTarget);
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
  if (const Tensor weight = ctx.saved(kWeight); weight.defined()) shares = shares * weight.to(x.dtype());
  return g * (softmax(x, -1) * shares.sum(-1, true) - shares);
}

}  // namespace

ItemLosses item_cross_entropy(const Tensor& logits, const Tensor& target, const Tensor& weight,
                              int64_t ignore_index, double smoothing) {
  const Settings settings{ignore_index, smoothing};
  const Rows rows(logits, target, weight);
  const Shape items = part(rows.logits.shape(), 0, logits.dim() - 1);
  const auto reals = [&](const Shape& shape) {
    return allocate(kOp, shape, kernels::compute_dtype(logits.dtype()), logits.device());
  };
  const Tensor statistics = reals({items.numel(), sizeof(kernels::RowStatistics<float>) / sizeof(float)});
  ItemLosses result{reals(items), reals(items)};
  kernels::CrossEntropy call = rows.call(settings, statistics);
  call.losses = data(result.losses);
  call.label_weights = data(result.label_weights);
  kernels::dispatch(kOp, logits.device(), call);
  kernels::raise_known_fault(logits.device());
  record(kOp, result.losses, {logits}, {logits, target, weight, statistics}, [settings](GradContext& ctx) {
    ctx.give(0, classes_second(fused_or_plain<kernels::CrossEntropyGrad>(ctx.grad().device(), fused_gradient,
                                                                         plain_gradient, ctx, settings)));
  });
  return result;
}

}  // namespace lockstep::detail
