#include <lockstep/core/autograd/node.h>
#include <lockstep/core/ops/sliding_windows.h>
#include <lockstep/core/pooling.h>
#include <lockstep/kernels/calls/pooling.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep {

using namespace detail;
using kernels::Pool;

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

/// `chosen` is given for `Select` and `Spread`. Those two are each other's gradient, as the averages are.
Tensor pool(const char* op, Pool::Kind kind, const SlidingWindows& w, MemoryFormat format, const Tensor& x,
            Tensor chosen = {}) {
  using enum Pool::Kind;
  const Shape planes = part(x.shape(), 0, x.dim() - 2);
  const Shape shape = join(planes, Pool::is_transposed(kind) ? Shape{w.rows.input, w.columns.input}
                                                             : Shape{w.rows.output, w.columns.output});
  const bool is_last = format == MemoryFormat::ChannelsLast;
  const Tensor in = x.detach().to(format);
  const Tensor out = allocate(op, shape, x.dtype(), x.device(), format);
  // Contiguous samples follow each other as their channels do, so they count as one.
  Pool call{.kind = kind,
            .dtype = x.dtype(),
            .batch = is_last ? x.size(0) : 1,
            .channels = is_last ? x.size(1) : planes.numel(),
            .channels_last = is_last,
            .rows = w.rows,
            .columns = w.columns,
            .in = data(in),
            .out = data(out)};
  if (kind == Max) chosen = allocate_like(op, out, call.chosen_dtype());
  call.chosen = data(chosen);
  if (out.numel() > 0) kernels::dispatch(op, x.device(), call);
  const Pool::Kind transpose = kind == Average       ? AverageGrad
                               : kind == AverageGrad ? Average
                               : kind == Spread      ? Select
                                                     : Spread;
  return record(op, out, {x}, {chosen}, [op, transpose, w, format](GradContext& ctx) {
    ctx.give(0, pool(op, transpose, w, format, ctx.grad(), ctx.saved(0)));
  });
}

}  // namespace

Tensor max_pool2d(const Tensor& x, Size2d kernel_size, const MaxPool2dOptions& options) {
  const char* op = "max_pool2d";
  return pool(op, Pool::Kind::Max,
              pooling_windows(op, x, kernel_size, options.stride, options.padding, options.dilation),
              format_of(x), x);
}

Tensor avg_pool2d(const Tensor& x, Size2d kernel_size, const AvgPool2dOptions& options) {
  const char* op = "avg_pool2d";
  return pool(op, Pool::Kind::Average,
              pooling_windows(op, x, kernel_size, options.stride, options.padding, 1), format_of(x), x);
}

}  // namespace lockstep
