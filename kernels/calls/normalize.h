#pragma once

#include <lockstep/kernels/dtype.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// How contiguous x[batch, channels, spatial] falls into the sets that are normalised together.
/// Layer norm is the case of one group and one position.
struct NormGeometry {
  int64_t batch = 0;
  int64_t channels = 0;
  int64_t spatial = 1;
  int64_t groups = 0;  ///< per sample; 0 makes one set of each channel over the whole batch

  constexpr bool per_channel() const { return groups == 0; }
  constexpr int64_t numel() const { return batch * channels * spatial; }
  constexpr int64_t sets() const { return per_channel() ? channels : batch * groups; }
  /// A set is made of runs: the `spatial` elements of one channel of one sample.
  constexpr int64_t runs() const { return per_channel() ? batch : channels / groups; }
  constexpr int64_t set_size() const { return runs() * spatial; }
  constexpr int64_t offset(int64_t set, int64_t run) const {
    return (per_channel() ? run * channels + set : set * runs() + run) * spatial;
  }
  constexpr int64_t channel(int64_t set, int64_t run) const {
    return per_channel() ? set : set % groups * runs() + run;
  }
  constexpr int64_t set_of(int64_t sample, int64_t channel) const {
    return per_channel() ? channel : sample * groups + channel / runs();
  }
};

/// y = (x - mean) / sqrt(variance + eps) * weight + bias, for a non-empty x. Statistics (one per set),
/// weight and bias (one per channel, optional) are in the dtype's compute type.
struct Normalize {
  DType dtype = DType::F32;
  NormGeometry geometry = {};
  double eps = 0;
  const void* x = nullptr;
  const void* weight = nullptr;
  const void* bias = nullptr;
  void* mean = nullptr;
  void* variance = nullptr;  ///< biased
  void* y = nullptr;
  bool centred = true;  ///< false takes the mean to be 0, which is RMS norm; only with layer norm's geometry

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

/// The gradients of `forward`. Either `dx`, or `dweight` together with `dbias`, may be null.
struct NormalizeGrad {
  Normalize forward = {};
  const void* dy = nullptr;
  void* dx = nullptr;
  void* dweight = nullptr;
  void* dbias = nullptr;

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
