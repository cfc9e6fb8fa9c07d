#include <lockstep/core/autograd/node.h>
#include <lockstep/core/autograd/sum.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/kernels/math/element.h>

namespace lockstep::detail {

Tensor scaled_sum(const char* op, const Tensor& x, const Axes& axes, bool keepdim, DType dtype,
                  double divisor) {
  return record(op, reduce(op, kernels::Reduce::Op::Sum, x, axes, keepdim, dtype, divisor), {x}, {},
                [kept = axes.result_shape(true), from = x.dtype(), divisor,
                 is_last = is_channels_last(x) && !x.is_contiguous()](GradContext& ctx) {
                  const Tensor share = divisor == 1 ? ctx.grad() : ctx.grad() / divisor;
                  const auto spread = [&](const Tensor& g) {
                    return g.reshape(kept).expand(ctx.input_shape(0));
                  };
                  // A convolution or a norm is going to need it dense, and the cast can do that on its way.
                  ctx.give(0, is_last ? converted("sum", spread(share), from, MemoryFormat::ChannelsLast)
                                      : spread(share.to(from)));
                });
}

Tensor sum_to(const Tensor& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  Dims dims;
  const int added = x.dim() - shape.size();
  for (int d = 0; d < x.dim(); ++d) {
    if (d < added || shape[d - added] != x.size(d)) dims.push_back(d);
  }
  return scaled_sum("sum", x, Axes("sum", x.shape(), dims), false, kernels::compute_dtype(x.dtype()), 1)
      .view(shape);
}

}  // namespace lockstep::detail
