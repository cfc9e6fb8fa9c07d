#include <lockstep/core/ops/sliding_windows.h>
#include <lockstep/nn/convolution.h>
#include <lockstep/nn/init/init.h>

namespace lockstep::nn {
namespace {

/// A weight of [first, second / groups, height, width], once the settings have been checked.
template <class Options>
Tensor filters(const char* layer, int64_t first, int64_t second, Size2d size, const Options& options) {
  detail::make_windows(layer, size, options.stride, options.padding, options.dilation);
  if (options.groups < 1 || first % options.groups != 0 || second % options.groups != 0) {
    detail::fail(layer, ": the channel counts ", first, " and ", second, " cannot both be split into ",
                 options.groups, " groups");
  }
  return detail::default_weight(layer, {first, second / options.groups, size.height, size.width});
}

}  // namespace

Conv1d::Conv1d(int64_t in_channels, int64_t out_channels, int64_t kernel_size, const Conv1dOptions& options)
    : weight(parameter("weight",
                       filters("Conv1d", out_channels, in_channels, {1, kernel_size}, options).squeeze(2))),
      bias(parameter("bias", options.bias ? detail::default_bias(weight, out_channels) : Tensor())),
      options_{options.stride, options.padding, options.dilation, options.groups} {}

Tensor Conv1d::operator()(const Tensor& x) const { return hooked(x, conv1d(x, weight, bias, options_)); }

Conv2d::Conv2d(int64_t in_channels, int64_t out_channels, Size2d kernel_size, const Conv2dOptions& options)
    : weight(parameter("weight", filters("Conv2d", out_channels, in_channels, kernel_size, options))),
      bias(parameter("bias", options.bias ? detail::default_bias(weight, out_channels) : Tensor())),
      options_{options.stride, options.padding, options.dilation, options.groups} {}

Tensor Conv2d::operator()(const Tensor& x) const { return hooked(x, conv2d(x, weight, bias, options_)); }

ConvTranspose2d::ConvTranspose2d(int64_t in_channels, int64_t out_channels, Size2d kernel_size,
                                 const ConvTranspose2dOptions& options)
    : weight(
          parameter("weight", filters("ConvTranspose2d", in_channels, out_channels, kernel_size, options))),
      bias(parameter("bias", options.bias ? detail::default_bias(weight, out_channels) : Tensor())),
      options_{options.stride, options.padding, options.output_padding, options.groups, options.dilation} {}

Tensor ConvTranspose2d::operator()(const Tensor& x) const {
  return hooked(x, conv_transpose2d(x, weight, bias, options_));
}

}  // namespace lockstep::nn
