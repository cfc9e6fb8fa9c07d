#include <algorithm>
#include <array>

#include <lockstep/core/autograd/node.h>
#include <lockstep/core/autograd/sum.h>
#include <lockstep/core/convolution.h>
#include <lockstep/core/ops/autocast.h>
#include <lockstep/core/ops/sliding_windows.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/kernels/calls/convolution.h>
#include <lockstep/kernels/runtime/dispatch.h>

namespace lockstep {

using namespace detail;
using kernels::ConvGeometry;
using Result = kernels::Convolution::Result;

namespace {

Shape shape_of(Result which, const ConvGeometry& g) {
  if (which == Result::X) return {g.batch, g.in_channels, g.rows.input, g.columns.input};
  if (which == Result::Y) return {g.batch, g.out_channels, g.rows.output, g.columns.output};
  return {g.out_channels, g.in_channels / g.groups, g.rows.size, g.columns.size};
}

MemoryFormat format_for(Result which, const ConvGeometry& g, Device device) {
  const bool is_last = which == Result::W ? g.has_weights_last(device) : g.channels_last;
  return is_last ? MemoryFormat::ChannelsLast : MemoryFormat::Contiguous;
}

/// Autocast's cast, which on its way also reorders an argument that has to become channels-last.
Tensor prepared(const char* op, const Tensor& x, MemoryFormat format) {
  if (format == MemoryFormat::Contiguous) return autocast_narrow(x);
  // A parameter with one channel or one tap is in both formats, and keeps its 16-bit copy.
  if (x.is_contiguous(format)) return autocast_narrow(x.is_contiguous() ? x : x.to(format));
  return converted(op, x, autocast_narrowed(x.dtype()), format);
}

Tensor bias_gradient(const Tensor& g) {
  // Short planes make poor vectors, so then the samples are summed first.
  const bool by_samples = g.is_contiguous() && g.size(0) >= 8 && g.size(2) * g.size(3) < 256;
  return sum_to(by_samples ? sum_to(g, part(g.shape(), 1, 4)) : g, {g.size(1), 1, 1}).flatten();
}

/// A tensor and which of the convolution's three arrays it is.
struct Part {
  Result role;
  Tensor tensor;
};

/// The sum of y * conv(x, w) is linear in each of x, w and y, and any one of the three arrays computed
/// from the other two is a partial derivative of that sum. So they are each other's gradients.
Tensor convolve(const char* op, Result result, const ConvGeometry& geometry, const Part& a, const Part& b,
                const Tensor& bias = {}) {
  const Device device = a.tensor.device();
  const Tensor out = allocate(op, shape_of(result, geometry), a.tensor.dtype(), device,
                              format_for(result, geometry, device));
  if (out.numel() == 0 || a.tensor.numel() == 0 || b.tensor.numel() == 0) {
    copy_into(out, 0);
  } else {
    const auto dense = [&](const Part& part) {
      return Part{part.role, part.tensor.detach().to(format_for(part.role, geometry, device))};
    };
    const std::array<Part, 3> parts{{{result, out}, dense(a), dense(b)}};
    const auto array = [&](Result role) { return data(std::ranges::find(parts, role, &Part::role)->tensor); };
    kernels::dispatch(op, out.device(),
                      kernels::Convolution{.result = result,
                                           .dtype = out.dtype(),
                                           .geometry = geometry,
                                           .x = array(Result::X),
                                           .w = array(Result::W),
                                           .y = array(Result::Y),
                                           .tf32 = thread_modes.tf32});
  }
  if (bias.defined())
    map_into<formula::Add>(op, out, {out, bias.detach().reshape({out.size(1), 1, 1})}, out.dtype());
  return record(op, out, {a.tensor, b.tensor, bias}, {{b.tensor, kFor<0>}, {a.tensor, kFor<1>}},
                [op, result, geometry, roles = std::array{a.role, b.role}](GradContext& ctx) {
                  const Tensor g = ctx.grad().to(format_for(result, geometry, ctx.grad().device()));
                  for (const int i : {0, 1}) {
                    if (ctx.needs(i))
                      ctx.give(i,
                               convolve(op, roles[i], geometry, {result, g}, {roles[1 - i], ctx.saved(i)}));
                  }
                  if (ctx.needs(2)) ctx.give(2, bias_gradient(g));
                });
}

void check_arguments(const char* op, const Tensor& x, const Tensor& weight, int64_t groups) {
  check_images(op, x);
  if (weight.dim() != 4) fail(op, ": the weight must have 4 dimensions, got ", weight.shape());
  if (groups < 1 || weight.size(0) % groups != 0)
    fail(op, ": the first size of the weight ", weight.shape(), " cannot be split into ", groups, " groups");
}

/// Runs a convolution or its transpose on images that may lack the batch dimension.
Tensor apply(const char* op, Result result, const Tensor& x, const Tensor& weight, const Tensor& bias,
             int64_t groups, const SlidingWindows& windows) {
  const ConvGeometry geometry{.batch = x.dim() == 4 ? x.size(0) : 1,
                              .in_channels = weight.size(1) * groups,
                              .out_channels = weight.size(0),
                              .groups = groups,
                              .rows = windows.rows,
                              .columns = windows.columns,
                              .channels_last = is_channels_last(x) || weight.impl().opted_in};
  const Result given = result == Result::Y ? Result::X : Result::Y;
  if (const int64_t channels = shape_of(given, geometry)[1]; x.size(-3) != channels) {
    fail(op, ": the input ", x.shape(), " has ", x.size(-3), " channels, but the weight ", weight.shape(),
         " in ", groups, " group(s) takes ", channels);
  }
  // The CPU backend holds padded images, so their size must be representable too.
  check_sizes(op, {geometry.in_channels, windows.rows.input + 2 * windows.rows.padding,
                   windows.columns.input + 2 * windows.columns.padding});
  check_shape(op, "the bias", bias, shape_of(result, geometry)[1]);
  const Tensor images =
      prepared(op, x.dim() == 4 ? x : x.unsqueeze(0), format_for(given, geometry, x.device()));
  const Tensor filters = prepared(op, weight, format_for(Result::W, geometry, x.device()));
  const Tensor shift = autocast_narrow(bias);
  check_same_dtype_and_device(op, images, filters);
  check_same_dtype_and_device(op, images, shift);
  const Tensor out = convolve(op, result, geometry, {given, images}, {Result::W, filters}, shift);
  return x.dim() == 4 ? out : out.squeeze(0);
}

Tensor slide(const char* op, const Tensor& x, const Tensor& weight, const Tensor& bias,
             const Conv2dFuncOptions& options) {
  check_arguments(op, x, weight, options.groups);
  const SlidingWindows windows =
      make_windows(op, {weight.size(2), weight.size(3)}, options.stride, options.padding, options.dilation);
  return apply(op, Result::Y, x, weight, bias, options.groups, slide_over(op, windows, x.shape()));
}

Tensor slide_back(const char* op, const Tensor& x, const Tensor& weight, const Tensor& bias,
                  const ConvTranspose2dFuncOptions& options) {
  check_arguments(op, x, weight, options.groups);
  SlidingWindows windows =
      make_windows(op, {weight.size(2), weight.size(3)}, options.stride, options.padding, options.dilation);
  const auto reverse = [&](kernels::SlidingWindow& window, int64_t size, int64_t extra) {
    if (extra < 0 || extra >= std::max(window.stride, window.dilation))
      fail(op, ": output_padding must be at least 0 and below the stride or the dilation, got ", extra);
    window.output = size;
    window.input =
        (size - 1) * window.stride - 2 * window.padding + window.dilation * (window.size - 1) + extra + 1;
    if (window.input < 1)
      fail(op, ": a padding of ", window.padding, " leaves no output for the input ", x.shape());
  };
  reverse(windows.rows, x.size(-2), options.output_padding.height);
  reverse(windows.columns, x.size(-1), options.output_padding.width);
  return apply(op, Result::X, x, weight, bias, options.groups, windows);
}

/// A signal as an image of one row. Errors after this show the shapes with that row.
Tensor as_image(const char* op, const Tensor& x, const Tensor& weight) {
  if ((x.dim() != 2 && x.dim() != 3) || weight.dim() != 3)
    fail(op, ": the input must be [N, C, L] or [C, L] and the weight have 3 dimensions, got ", x.shape(),
         " and ", weight.shape());
  return x.unsqueeze(-2);
}

}  // namespace

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv2dFuncOptions& options) {
  return slide("conv2d", x, weight, bias, options);
}

Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvTranspose2dFuncOptions& options) {
  return slide_back("conv_transpose2d", x, weight, bias, options);
}

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv1dFuncOptions& o) {
  const char* op = "conv1d";
  const Tensor image = as_image(op, x, weight);
  return slide(op, image, autocast_narrow(weight).unsqueeze(2), bias,
               {{1, o.stride}, {0, o.padding}, {1, o.dilation}, o.groups})
      .squeeze(-2);
}

Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvTranspose1dFuncOptions& o) {
  const char* op = "conv_transpose1d";
  const Tensor image = as_image(op, x, weight);
  return slide_back(op, image, autocast_narrow(weight).unsqueeze(2), bias,
                    {{1, o.stride}, {0, o.padding}, {0, o.output_padding}, o.groups, {1, o.dilation}})
      .squeeze(-2);
}

}  // namespace lockstep
