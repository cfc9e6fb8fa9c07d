#pragma once

#include <lockstep/kernels/calls/sliding_window.h>
#include <lockstep/kernels/dtype.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// The sizes that relate x[batch, in_channels, H, W], w[out_channels, in_channels / groups, R, S] and
/// y[batch, out_channels, P, Q].
struct ConvGeometry {
  int64_t batch = 0;
  int64_t in_channels = 0;
  int64_t out_channels = 0;
  int64_t groups = 1;
  SlidingWindow rows = {};
  SlidingWindow columns = {};
  bool channels_last = false;  ///< x and y are stored as [batch, height, width, channels]

  constexpr int64_t in_pixels() const { return rows.input * columns.input; }
  constexpr int64_t out_pixels() const { return rows.output * columns.output; }
  constexpr int64_t taps() const { return rows.size * columns.size; }
  /// The inputs that one output element reads.
  constexpr int64_t patch() const { return in_channels / groups * taps(); }
  constexpr int64_t x_offset(int64_t sample, int64_t channel, int64_t pixel) const {
    return channels_last ? (sample * in_pixels() + pixel) * in_channels + channel
                         : (sample * in_channels + channel) * in_pixels() + pixel;
  }
  constexpr bool is_depthwise() const {
    return groups > 1 && groups == in_channels && groups == out_channels;
  }
  /// Whether w has its channels last too. cuDNN needs that; the CPU repacks weights anyway.
  bool has_weights_last(Device device) const { return channels_last && device.is_cuda(); }
};

/// Computes one of a convolution's three dense arrays from the other two. None is empty.
struct Convolution {
  /// `Y` is the convolution itself; `X` and `W` are its gradients, with y standing for the incoming one.
  enum class Result { Y, X, W };

  Result result = Result::Y;
  DType dtype = DType::F32;
  ConvGeometry geometry = {};
  void* x = nullptr;
  void* w = nullptr;
  void* y = nullptr;
  bool tf32 = false;  ///< a GPU may round f32 inputs to TF32

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
