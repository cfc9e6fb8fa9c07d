#include <cmath>
#include <vector>

#include <lockstep/kernels/calls/normalize.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/normalize_columns.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/sum.h>

namespace lockstep::kernels {
namespace cpu {
namespace {

constexpr int64_t kPasses = 3;

/// Calls `visit(offset, length, channel_of)` on each contiguous stretch of a set, where `channel_of(i)`
/// is a constant or counts up, so that either way a loop over the stretch vectorises.
template <class Visit>
void for_each_stretch(const NormGeometry& g, int64_t set, const Visit& visit) {
  if (g.spatial == 1 && !g.per_channel()) {
    return visit(g.offset(set, 0), g.runs(), [first = g.channel(set, 0)](int64_t i) { return first + i; });
  }
  const int64_t runs = g.runs();
  const int64_t step = g.offset(set, 1) - g.offset(set, 0);
  int64_t offset = g.offset(set, 0);
  int64_t channel = g.channel(set, 0);
  for (int64_t run = 0; run < runs; ++run, offset += step, channel += g.per_channel() ? 0 : 1) {
    visit(offset, g.spatial, [channel](int64_t /*i*/) { return channel; });
  }
}

/// The mean of `term(offset, channel)` over a set.
template <class T, class Term>
T mean_over(const NormGeometry& g, int64_t set, const Term& term) {
  double total = 0;
  for_each_stretch(g, set, [&](int64_t offset, int64_t length, auto channel_of) {
    total += sum_of(length, [=](int64_t i) { return term(offset + i, channel_of(i)); });
  });
  return static_cast<T>(total / static_cast<double>(g.set_size()));
}

/// out[offset] = value(offset, channel) over a set.
template <class T, class Value>
void write_set(const NormGeometry& g, int64_t set, T* out, const Value& value) {
  for_each_stretch(g, set, [=](int64_t offset, int64_t length, auto channel_of) {
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) out[offset + i] = value(offset + i, channel_of(i));
  });
}

template <class T>
std::vector<T> per_channel(const Normalize& call, const void* given, T otherwise) {
  const auto* values = static_cast<const T*>(given);
  return given != nullptr ? std::vector<T>(values, values + call.geometry.channels)
                          : std::vector<T>(call.geometry.channels, otherwise);
}

/// x -> (x - mean) / sqrt(variance + eps) for one set.
template <class T>
struct Standardizer {
  T mean;
  T inverse_std;

  Standardizer(const Normalize& call, int64_t set)
      : mean(static_cast<const T*>(call.mean)[set]),
        inverse_std(static_cast<const T*>(call.inverse_std)[set]) {}

  T operator()(T x) const { return (x - mean) * inverse_std; }
};

template <class T>
void measure(const Normalize& call, const T* x, int64_t set) {
  const auto moments_times = [&](T shrink) {
    const auto mean_from = [&](T origin) {
      if (!call.centred) return T{0};
      return mean_over<T>(call.geometry, set, [=](int64_t at, int64_t) { return x[at] * shrink - origin; });
    };
    const T estimate = mean_from(0);
    const auto squared = [=](int64_t at, int64_t) {
      return (x[at] * shrink - estimate) * (x[at] * shrink - estimate);
    };
    return Moments<T>::around(estimate, mean_from(estimate), mean_over<T>(call.geometry, set, squared));
  };
  T shrink = 1;
  Moments<T> moments = moments_times(shrink);
  if (!std::isfinite(moments.variance)) moments = moments_times(shrink = Normalize::shrink_factor<T>());
  call.write_statistics(set, moments.mean / shrink, moments.variance, shrink);
}

template <class T>
void normalize(const Normalize& call) {
  const NormGeometry& g = call.geometry;
  const auto input = Widened<T>::input(call.x, call.dtype, g.numel());
  const Widened<T> output(call.y, call.dtype, g.numel());
  const std::vector<T> weights = per_channel<T>(call, call.weight, 1);
  const std::vector<T> biases = per_channel<T>(call, call.bias, 0);
  const auto residual = Widened<T>::input(call.residual, call.dtype, g.numel());
  parallel_for(g.sets(), kPasses * g.set_size(), [&](int64_t begin, int64_t end) {
    const T* x = input.data();
    const T* weight = weights.data();
    const T* bias = biases.data();
    for (int64_t set = begin; set < end; ++set) {
      if (!call.given_statistics) measure(call, x, set);
      const Standardizer<T> standard(call, set);
      const auto affine = [=](int64_t at, int64_t c) { return standard(x[at]) * weight[c] + bias[c]; };
      const auto relu = [](T value) { return value <= 0 ? 0 : value; };
      if (const T* added = residual.data()) {
        write_set(g, set, output.data(),
                  [=](int64_t at, int64_t c) { return relu(affine(at, c) + added[at]); });
      } else if (call.relu) {
        write_set(g, set, output.data(), [=](int64_t at, int64_t c) { return relu(affine(at, c)); });
      } else {
        write_set(g, set, output.data(), affine);
      }
    }
  });
  output.commit();
}

template <class T>
void input_gradient(const NormalizeGrad& call, const T* x, const T* dy) {
  const NormGeometry& g = call.forward.geometry;
  const Widened<T> dx(call.dx, call.forward.dtype, g.numel());
  const std::vector<T> weights = per_channel<T>(call.forward, call.forward.weight, 1);
  parallel_for(g.sets(), kPasses * g.set_size(), [&](int64_t begin, int64_t end) {
    const T* weight = weights.data();
    for (int64_t set = begin; set < end; ++set) {
      const Standardizer<T> standard(call.forward, set);
      const auto scaled = [=](int64_t at, int64_t c) { return dy[at] * weight[c]; };
      const T shift = call.forward.centred ? mean_over<T>(g, set, scaled) : 0;
      const T tilt =
          mean_over<T>(g, set, [=](int64_t at, int64_t c) { return dy[at] * weight[c] * standard(x[at]); });
      write_set(g, set, dx.data(), [=](int64_t at, int64_t c) {
        return standard.inverse_std * (dy[at] * weight[c] - shift - standard(x[at]) * tilt);
      });
    }
  });
  dx.commit();
}

template <class T>
void affine_gradients(const NormalizeGrad& call, const T* x, const T* dy) {
  const NormGeometry& g = call.forward.geometry;
  parallel_for(g.channels, g.batch * g.spatial, [&](int64_t begin, int64_t end) {
    std::vector<double> dweight(end - begin);
    std::vector<double> dbias(end - begin);
    for (int64_t sample = 0; sample < g.batch; ++sample) {
      for (int64_t c = begin; c < end;) {
        const Standardizer<T> standard(call.forward, g.set_of(sample, c));
        const int64_t set_end = std::min(end, g.per_channel() ? c + 1 : round_up(c + 1, g.runs()));
        // With one position per channel, the loop that can vectorise is the one over channels.
        for (; g.spatial == 1 && c < set_end; ++c) {
          const int64_t at = sample * g.channels + c;
          dweight[c - begin] += dy[at] * standard(x[at]);
          dbias[c - begin] += dy[at];
        }
        for (; c < set_end; ++c) {
          const int64_t at = (sample * g.channels + c) * g.spatial;
          dweight[c - begin] +=
              sum_of(g.spatial, [=](int64_t i) -> double { return dy[at + i] * standard(x[at + i]); });
          dbias[c - begin] += sum_of(g.spatial, [=](int64_t i) -> double { return dy[at + i]; });
        }
      }
    }
    std::copy(dweight.begin(), dweight.end(), static_cast<T*>(call.dweight) + begin);
    std::copy(dbias.begin(), dbias.end(), static_cast<T*>(call.dbias) + begin);
  });
}

}  // namespace
}  // namespace cpu

void Normalize::on_cpu() const {
  if (geometry.channels_last) return cpu::normalize_columns(*this);
  cpu::visit_real(dtype, [&]<class T>(T) { cpu::normalize<T>(*this); });
}

void NormalizeGrad::on_cpu() const {
  if (forward.geometry.channels_last) return cpu::normalize_columns_grad(*this);
  cpu::visit_real(forward.dtype, [&]<class T>(T) {
    const auto x = cpu::Widened<T>::input(forward.x, forward.dtype, forward.geometry.numel());
    const auto incoming = cpu::Widened<T>::input(dy, forward.dtype, forward.geometry.numel());
    if (dx != nullptr) cpu::input_gradient<T>(*this, x.data(), incoming.data());
    if (dweight != nullptr) cpu::affine_gradients<T>(*this, x.data(), incoming.data());
  });
}

}  // namespace lockstep::kernels
