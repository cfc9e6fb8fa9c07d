// Layer norm and RMS norm. A transformer's have a residual sum before them and a cast after them, and the
// opposite in backward. Each of those would be a pass over memory, so the kernels do them on the way.

#include <cfloat>

#include <lockstep/core/elementwise.h>
#include <lockstep/core/normalization.h>
#include <lockstep/core/ops/autocast.h>
#include <lockstep/core/ops/normalization.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/core/tensor/narrow_copy.h>
#include <lockstep/kernels/calls/row_norm.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep {

using namespace detail;

namespace {

kernels::NormArray norm_array(const Tensor& x) {
  return x.defined() ? kernels::NormArray{data(x), x.dtype()} : kernels::NormArray{};
}

/// If an f32 `x` was computed from a 16-bit tensor, as a residual sum is, that dtype. Its gradient will then
/// be cast to it.
std::optional<DType> narrow_source_of(const Tensor& x) {
  const Node* node = x.impl().node.get();
  if (x.dtype() != DType::F32 || node == nullptr || node->kind != Node::Kind::Op) return {};
  for (const auto& input : static_cast<const OpNode*>(node)->inputs) {
    if (input && element_size(input->dtype) == 2 && input->shape == x.shape()) return input->dtype;
  }
  return {};
}

void row_norm_backward(GradContext& ctx, const char* op, const Norm& norm) {
  if (thread_modes.grad) return norm_backward(ctx, op, norm, ctx.grad());
  const Tensor x = ctx.saved(kNormInput);
  const auto room = [&](const Shape& shape, DType dtype) {
    return allocate("backward", shape, dtype, x.device());
  };
  const auto runs_with = [&](const Tensor& y) { return kernels::RowNorm::runs_on(x.device(), {}, data(y)); };
  Tensor g = ctx.grad().contiguous();
  if (!runs_with(g)) g = g.clone();
  Tensor waiting;
  Tensor dx;
  Tensor narrow_dx;
  if (ctx.needs(kNormInput)) {
    waiting = ctx.take_waiting(kNormInput);
    if (!runs_with(waiting)) waiting = waiting.clone();
    dx = room(x.shape(), x.dtype());
    if (const std::optional<DType> narrow = narrow_source_of(x)) narrow_dx = room(x.shape(), *narrow);
  }
  const bool affine = ctx.needs(kNormWeight) || ctx.needs(kNormBias);
  const Tensor dweight = affine ? room(norm.geometry.channels, kernels::compute_dtype(x.dtype())) : Tensor();
  const Tensor dbias = affine ? room(dweight.shape(), dweight.dtype()) : Tensor();
  kernels::dispatch(
      "backward", x.device(),
      kernels::RowNormGrad{.forward = norm_call(norm, x, ctx.saved(kNormWeight), ctx.saved(kNormStatistics)),
                           .dy = norm_array(g),
                           .waiting = data(waiting),
                           .dx = data(dx),
                           .narrow_dx = norm_array(narrow_dx),
                           .dweight = data(dweight),
                           .dbias = data(dbias)});
  if (narrow_dx.defined()) attach_narrow_copy(dx, narrow_dx);
  ctx.give(kNormInput, dx);
  ctx.give(kNormWeight, dweight);
  ctx.give(kNormBias, dbias);
}

/// `residual` may be undefined. With one, the output is in the autocast dtype; without, it has a copy in
/// that.
AddNormResult normalize_rows(const char* op, const Norm& norm, const Tensor& input, const Tensor& residual,
                             const Tensor& given_weight, const Tensor& given_bias) {
  const bool adds = residual.defined();
  const DType dtype = adds ? promote(input.dtype(), residual.dtype()) : input.dtype();
  const auto room = [&](DType of) { return allocate(op, input.shape(), of, input.device()); };
  const auto as_term = [&](const Tensor& x) { return (dtype == DType::F64 ? x.to(dtype) : x).contiguous(); };
  const Tensor first = as_term(input);
  const Tensor second = adds ? as_term(residual) : Tensor();
  const Tensor x = adds ? room(dtype) : first;
  const Tensor weight = channel_values(given_weight, dtype);
  const Tensor bias = channel_values(given_bias, dtype);
  const Tensor statistics = allocate_norm_statistics(op, norm, x);
  kernels::RowNorm call{.norm = norm_call(norm, x, weight, statistics)};
  call.norm.bias = data(bias);
  if (x.numel() == 0 || !kernels::RowNorm::runs_on(x.device(), call.norm, data(first), data(second))) {
    const Tensor sum = adds ? first + second : first;
    const Tensor y = normalize(op, norm, sum, weight, bias).output;
    return {adds ? autocast_narrow(y) : y, sum};
  }

  const DType narrow = autocast_narrowed(dtype);
  const Tensor narrow_y = narrow != dtype && (adds || dtype == DType::F32) ? room(narrow) : Tensor();
  const Tensor y = adds && narrow_y.defined() ? narrow_y : room(dtype);
  if (!y.is_same(narrow_y)) call.norm.y = data(y);
  call.narrow_y = norm_array(narrow_y);
  if (adds) std::ranges::copy(std::array{norm_array(first), norm_array(second)}, call.terms);
  kernels::dispatch(op, x.device(), call);
  if (adds) {
    record(op, x, {first, second}, {}, [](GradContext& ctx) {
      for (const int i : {0, 1}) ctx.give(i, ctx.grad());
    });
  } else if (narrow_y.defined()) {
    attach_narrow_copy(y, narrow_y);
  }
  return {record(op, y, {x, weight, bias}, {x, weight, statistics},
                 [op, norm](GradContext& ctx) { row_norm_backward(ctx, op, norm); }),
          x};
}

/// Checks the arguments first. Without `eps` it is RMS norm's.
AddNormResult row_norm(const char* op, bool centred, const Tensor& x, const Tensor& residual,
                       const Shape& normalized_shape, const Tensor& weight, const Tensor& bias,
                       std::optional<double> eps) {
  const int leading = x.dim() - normalized_shape.size();
  if (normalized_shape.empty() || leading < 0 || part(x.shape(), leading, x.dim()) != normalized_shape)
    fail(op, ": the input ", x.shape(), " does not end in the normalized shape ", normalized_shape);
  const bool is_f64 = x.dtype() == DType::F64 || (residual.defined() && residual.dtype() == DType::F64);
  const Norm norm{.geometry = {.batch = part(x.shape(), 0, leading).numel(),
                               .channels = normalized_shape.numel(),
                               .groups = 1},
                  .eps = eps.value_or(is_f64 ? DBL_EPSILON : FLT_EPSILON),
                  .centred = centred};
  check_norm_arguments(op, x, normalized_shape, weight, bias, norm.eps);
  return normalize_rows(op, norm, x, residual, weight, bias);
}

Tensor checked_residual(const char* op, const Tensor& x, const Tensor& residual) {
  check_floating(op, residual);
  check_shape(op, "the residual", residual, x.shape());
  check_same_device(op, x, residual);
  return residual;
}

}  // namespace

Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, const Tensor& bias,
                  double eps) {
  return row_norm("layer_norm", true, x, {}, normalized_shape, weight, bias, eps).output;
}

Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight,
                std::optional<double> eps) {
  return row_norm("rms_norm", false, x, {}, normalized_shape, weight, {}, eps).output;
}

AddNormResult add_layer_norm(const Tensor& x, const Tensor& residual, const Shape& normalized_shape,
                             const Tensor& weight, const Tensor& bias, double eps) {
  const char* op = "add_layer_norm";
  return row_norm(op, true, x, checked_residual(op, x, residual), normalized_shape, weight, bias, eps);
}

AddNormResult add_rms_norm(const Tensor& x, const Tensor& residual, const Shape& normalized_shape,
                           const Tensor& weight, std::optional<double> eps) {
  const char* op = "add_rms_norm";
  return row_norm(op, false, x, checked_residual(op, x, residual), normalized_shape, weight, {}, eps);
}

}  // namespace lockstep
