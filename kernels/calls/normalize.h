#pragma once

#include <cmath>

#include <lockstep/kernels/dtype.h>
#include <lockstep/kernels/math/host_device.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// How dense x[batch, channels, spatial] falls into the sets that are normalised together.
/// Layer norm is the case of one group and one position.
struct NormGeometry {
  int64_t batch = 0;
  int64_t channels = 0;
  int64_t spatial = 1;
  int64_t groups = 0;  ///< per sample; 0 makes one set of each channel over the whole batch
  /// It is stored as [batch, spatial, channels], which `offset` does not describe. Not for f64.
  bool channels_last = false;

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

/// A set's mean and biased variance.
template <class C>
struct Moments {
  C mean;
  C variance;

  /// From a first estimate of the mean, and the means of the distances from it and of their squares. The
  /// distances are small, so they correct the estimate's rounding: equal elements get exactly their value.
  LOCKSTEP_HD static Moments around(C estimate, C distance, C squared_distance) {
    const C spread = squared_distance - distance * distance;
    return {estimate + distance, spread < 0 ? 0 : spread};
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
  void* variance = nullptr;     ///< biased
  void* inverse_std = nullptr;  ///< 1 / sqrt(variance + eps), which is right even if the variance overflows
  void* y = nullptr;
  bool centred = true;  ///< false takes the mean to be 0, which is RMS norm; only with layer norm's geometry
  /// `mean` and `inverse_std` are read instead of measured; only with batch norm's geometry.
  bool given_statistics = false;
  /// y goes through a ReLU, after an optional `residual` that is laid out as x is. Only with batch norm's
  /// geometry.
  bool relu = false;
  const void* residual = nullptr;

  template <class C>
  LOCKSTEP_HD C activated(C value) const {
    return relu && value <= 0 ? 0 : value;
  }

  /// If a set's squares overflow, it is measured again with its elements multiplied by this.
  template <class C>
  LOCKSTEP_HD static constexpr C shrink_factor() {
    return static_cast<C>(sizeof(C) == sizeof(float) ? 0x1p-80 : 0x1p-600);
  }

  /// `inverse_std`, from the variance of the elements times `shrink`.
  template <class C>
  LOCKSTEP_HD C inverse_std_of(C shrunk_variance, C shrink) const {
    const C whole = shrunk_variance / shrink / shrink;
    return std::isfinite(whole) ? 1 / std::sqrt(whole + static_cast<C>(eps))
                                : shrink / std::sqrt(shrunk_variance);
  }

  template <class C>
  LOCKSTEP_HD void write_statistics(int64_t set, C set_mean, C shrunk_variance, C shrink) const {
    static_cast<C*>(mean)[set] = set_mean;
    static_cast<C*>(variance)[set] = shrunk_variance / shrink / shrink;
    static_cast<C*>(inverse_std)[set] = inverse_std_of(shrunk_variance, shrink);
  }

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

/// The gradients of `forward`. Either `dx`, or `dweight` together with `dbias`, may be null. Only with
/// channels last may `forward` have a ReLU.
struct NormalizeGrad {
  Normalize forward = {};
  const void* dy = nullptr;
  void* dx = nullptr;
  void* dweight = nullptr;
  void* dbias = nullptr;
  /// For a ReLU after a residual: gets that residual's gradient, which is dy + `addend` where `forward.y` is
  /// positive. Without it the ReLU's input is computed again, which saves reading y.
  void* dresidual = nullptr;
  const void* addend = nullptr;  ///< optional, and only with `dresidual`

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
