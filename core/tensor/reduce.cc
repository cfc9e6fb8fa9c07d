#include <lockstep/core/creation.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/memory_format.h>
#include <lockstep/core/tensor/modes.h>
#include <lockstep/core/tensor/reduce.h>
#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep::detail {

using kernels::Reduce;

Axes::Axes(const char* op, const Shape& shape, const Dims& dims) : shape_(shape) {
  if (dims.empty()) reduced_.set();
  for (const int64_t given : dims) {
    const int dim = wrap_dim(op, given, shape);
    if (reduced_[dim]) fail(op, ": dimension ", dim, " is listed twice in ", dims);
    reduced_[dim] = true;
  }
}

int64_t Axes::count() const {
  int64_t count = 1;
  for (int d = 0; d < shape_.size(); ++d) count *= contains(d) ? shape_[d] : 1;
  return count;
}

Shape Axes::result_shape(bool keepdim) const {
  Shape result;
  for (int d = 0; d < shape_.size(); ++d) {
    if (keepdim || !contains(d)) result.push_back(contains(d) ? 1 : shape_[d]);
  }
  return result;
}

Tensor reduce(const char* op, Reduce::Op kind, const Tensor& x, const Axes& axes, bool keepdim, DType dtype,
              double divisor, bool root) {
  const auto modes = plain_modes();
  const Shape result_shape = axes.result_shape(keepdim);
  if (axes.count() == 0 && !Reduce{.op = kind}.sums())
    fail(op, ": there is nothing to choose from in an empty dimension of ", x.shape());
  if (x.numel() == 0)
    return full(result_shape, divisor == 0 ? NAN : 0.0, {.dtype = dtype, .device = x.device()});

  // A position in the flattened tensor depends on the order of the dimensions, and no other result does.
  const bool finds_position = kind == Reduce::Op::ArgMax || kind == Reduce::Op::ArgMin;
  if (is_channels_last(x) && !x.is_contiguous() && !(finds_position && axes.count() == x.numel())) {
    const Dims order{0, 2, 3, 1};
    const Tensor stored = x.permute(order).detach();
    stored.impl().opted_in = false;
    Dims dims;
    for (int d = 0; d < order.size(); ++d) {
      if (axes.contains(static_cast<int>(order[d]))) dims.push_back(d);
    }
    const Tensor result =
        reduce(op, kind, stored, Axes(op, stored.shape(), dims), true, dtype, divisor, root);
    return result.permute({0, 3, 1, 2}).contiguous().view(result_shape).detach();
  }

  // The kernel takes one run of adjacent dimensions, so each such run gets a pass, innermost first.
  Tensor values = x.contiguous();
  const Shape& shape = x.shape();
  int dim = shape.size();
  int64_t inner = 1;
  const DType between = is_floating_point(x.dtype()) ? DType::F64 : DType::I64;
  const auto take = [&](bool reduced) {
    int64_t product = 1;
    for (; dim > 0 && (axes.contains(dim - 1) == reduced || shape[dim - 1] == 1); --dim)
      product *= shape[dim - 1];
    return product;
  };
  for (int64_t remaining = axes.count();;) {
    inner *= take(false);
    const int64_t length = take(true);
    const bool last = (remaining /= length) == 1;
    Tensor out = last ? allocate(op, result_shape, dtype, x.device())
                      : allocate(op, values.numel() / length, between, x.device());
    // A mean is a mean of means, which cannot overflow on the way.
    const double share = last ? divisor : divisor > 1 ? static_cast<double>(length) : 1;
    kernels::dispatch(op, x.device(),
                      Reduce{.op = kind,
                             .in = data(values),
                             .in_dtype = values.dtype(),
                             .out = data(out),
                             .out_dtype = out.dtype(),
                             .outer = out.numel() / inner,
                             .length = length,
                             .inner = inner,
                             .divisor = share,
                             .root = root});
    if (last) return out;
    values = std::move(out);
    divisor /= share;
    if (kind == Reduce::Op::SumOfSquares && !root) kind = Reduce::Op::Sum;
  }
}

}  // namespace lockstep::detail
