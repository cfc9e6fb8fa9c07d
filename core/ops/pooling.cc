#include <lockstep/core/autograd/node.h>
#include <lockstep/core/ops/indexing.h>
#include <lockstep/core/ops/sliding_windows.h>
#include <lockstep/core/pooling.h>
#include <lockstep/core/tensor/for_each.h>
#include <lockstep/kernels/calls/pooling.h>

namespace lockstep {

using namespace detail;

namespace {

SlidingWindows pooling_windows(const char* op, const Tensor& x, Size2d size, std::optional<Size2d> stride,
                               Size2d padding, Size2d dilation) {
  check_images(op, x);
  const SlidingWindows windows =
      slide_over(op, make_windows(op, size, stride.value_or(size), padding, dilation), x.shape());
  for (const kernels::SlidingWindow& window : {windows.rows, windows.columns}) {
    if (window.padding > window.size / 2)
      fail(op, ": the padding must be at most half the kernel size, got ", window.padding, " and ",
           window.size);
    if (window.padding > 0 && window.dilation > window.input)
      fail(op, ": a dilation of ", window.dilation, " steps over all of ", x.shape());
  }
  return windows;
}

Shape with_plane(const Tensor& x, int64_t height, int64_t width) {
  return join(part(x.shape(), 0, x.dim() - 2), {height, width});
}

/// Averaging is linear, so it and its transpose are each other's gradient.
Tensor average(const Tensor& x, const SlidingWindows& w, bool transposed) {
  const Shape shape = transposed ? with_plane(x, w.rows.input, w.columns.input)
                                 : with_plane(x, w.rows.output, w.columns.output);
  const Tensor out = allocate("avg_pool2d", shape, x.dtype(), x.device());
  const Tensor dense = x.detach().contiguous();
  for_each("avg_pool2d", x.device(), out.numel(),
           kernels::AveragePool{data(dense), data(out), x.dtype(), transposed, w.rows, w.columns});
  return record("avg_pool2d", out, {x}, {},
                [w, transposed](GradContext& ctx) { ctx.give(0, average(ctx.grad(), w, !transposed)); });
}

}  // namespace

Tensor max_pool2d(const Tensor& x, Size2d kernel_size, const MaxPool2dOptions& options) {
  const char* op = "max_pool2d";
  const SlidingWindows w =
      pooling_windows(op, x, kernel_size, options.stride, options.padding, options.dilation);
  const Tensor dense = x.contiguous();
  const Tensor indices = allocate(op, with_plane(x, w.rows.output, w.columns.output), DType::I64, x.device());
  for_each(op, x.device(), indices.numel(),
           kernels::MaxPoolIndices{data(dense), x.dtype(), data<int64_t>(indices), w.rows, w.columns});
  return gather(op, dense.flatten(-2), -1, indices.flatten(-2)).view(indices.shape());
}

Tensor avg_pool2d(const Tensor& x, Size2d kernel_size, const AvgPool2dOptions& options) {
  return average(x, pooling_windows("avg_pool2d", x, kernel_size, options.stride, options.padding, 1), false);
}

}  // namespace lockstep
