#pragma once

#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels {

/// Moves batch norm's running statistics towards a batch's and counts that batch, unless any new value would
/// not be finite.
struct UpdateRunningStatistics {
  struct Array {
    void* data = nullptr;
    DType dtype = DType::F32;
    int64_t stride = 1;
  };

  int64_t channels = 0;
  Array batch = {};  ///< the means, then the biased variances
  double correction = 1;
  double momentum = 0;
  Array mean = {};
  Array variance = {};
  Array count = {};  ///< optional

  /// The new value, as `running` would hold it.
  LOCKSTEP_HD double moved(const Array& running, int64_t channel, double target) const {
    const double value = load<double>(running.data, running.dtype, channel * running.stride);
    const double exact = (1 - momentum) * value + momentum * target;
    return visit_dtype(running.dtype,
                       [=](auto zero) { return convert<double>(convert<decltype(zero)>(exact)); });
  }
  LOCKSTEP_HD double new_mean(int64_t channel) const {
    return moved(mean, channel, load<double>(batch.data, batch.dtype, channel));
  }
  LOCKSTEP_HD double new_variance(int64_t channel) const {
    return moved(variance, channel, load<double>(batch.data, batch.dtype, channels + channel) * correction);
  }

  template <class Team>
  LOCKSTEP_KERNEL_CODE void run(const Team& team) const {
    int finite = 1;
    for (int64_t c = team.lane(); c < channels; c += team.size()) {
      if (!std::isfinite(new_mean(c)) || !std::isfinite(new_variance(c))) finite = 0;
    }
    if (team.reduce(finite, [](int a, int b) { return a & b; }) == 0) return;
    for (int64_t c = team.lane(); c < channels; c += team.size()) {
      store(mean.data, mean.dtype, c * mean.stride, new_mean(c));
      store(variance.data, variance.dtype, c * variance.stride, new_variance(c));
    }
    if (team.lane() == 0 && count.data != nullptr)
      store(count.data, count.dtype, 0, load<int64_t>(count.data, count.dtype, 0) + 1);
  }

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
