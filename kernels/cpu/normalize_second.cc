#include <algorithm>
#include <cmath>
#include <vector>

#include <lockstep/kernels/calls/normalize_second.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/sum.h>

namespace lockstep::kernels {
namespace cpu {
namespace {

constexpr int64_t kPasses = 4;

/// The arrays of a call, in the compute type.
template <class T>
struct Arrays {
  const T* x;
  const T* dy;
  const T* u;
  T* by_x;
  T* by_dy;
  T* by_weight;  ///< for each channel of each sample
};

/// Adds the terms of `count` elements of one channel, which are few enough to be summed as T.
template <class T>
void add_terms(SecondMoments<double>& sums, const Arrays<T>& a, int64_t first, int64_t count, T mean, T s,
               T weight) {
  T u = 0;
  T uz = 0;
  T dy = 0;
  T dyz = 0;
  T udy = 0;
#pragma omp simd reduction(+ : u, uz, dy, dyz, udy)
  for (int64_t i = first; i < first + count; ++i) {
    const T z = (a.x[i] - mean) * s;
    u += a.u[i];
    uz += a.u[i] * z;
    dy += a.dy[i];
    dyz += a.dy[i] * z;
    udy += a.u[i] * a.dy[i];
  }
  sums = sums + SecondMoments<double>{u, uz, dy * weight, dyz * weight, udy * weight};
}

template <class T>
void differentiate_set(const Normalize& call, Arrays<T> a, int64_t set) {
  constexpr int64_t kStretch = 512;
  const NormGeometry& g = call.geometry;
  const int64_t runs = g.runs();
  const int64_t spatial = g.spatial;
  const int64_t start = g.offset(set, 0);
  const int64_t step = g.offset(set, 1) - start;
  const T mean = static_cast<const T*>(call.mean)[set];
  const T s = static_cast<const T*>(call.inverse_std)[set];
  const auto weight_of = [&, first = g.channel(set, 0)](int64_t run) {
    return call.weight != nullptr ? static_cast<const T*>(call.weight)[first + (g.per_channel() ? 0 : run)]
                                  : 1;
  };

  SecondMoments<double> sums{};
  for (int64_t run = 0; run < runs; ++run) {
    for (int64_t done = 0; done < spatial; done += kStretch)
      add_terms(sums, a, start + run * step + done, std::min(kStretch, spatial - done), mean, s,
                weight_of(run));
  }
  sums = sums.means(call);
  const SecondMoments<T> m{T(sums.u), T(sums.uz), T(sums.g), T(sums.gz), T(sums.ug)};

  for (int64_t run = 0; run < runs; ++run) {
    const int64_t first = start + run * step;
    const T weight = weight_of(run);
    const auto by_g = [=](int64_t i) { return m.by_g(s, (a.x[i] - mean) * s, a.u[i]); };
    if (a.by_x != nullptr) {
#pragma omp simd
      for (int64_t i = first; i < first + spatial; ++i)
        a.by_x[i] = m.by_x(s, (a.x[i] - mean) * s, a.u[i], a.dy[i] * weight);
    }
    if (a.by_dy != nullptr) {
#pragma omp simd
      for (int64_t i = first; i < first + spatial; ++i) a.by_dy[i] = by_g(i) * weight;
    }
    if (a.by_weight != nullptr)
      a.by_weight[first / spatial] =
          T(sum_of(spatial, [=](int64_t i) { return by_g(first + i) * a.dy[first + i]; }));
  }
}

template <class T>
void differentiate(const NormalizeSecondGrad& call) {
  const NormGeometry& g = call.forward.geometry;
  const auto input = [&](const void* data) { return Widened<T>::input(data, call.forward.dtype, g.numel()); };
  const auto output = [&](void* data) {
    return Widened<T>(data, data != nullptr ? call.forward.dtype : kComputeDType<T>, g.numel());
  };
  const Widened<T> x = input(call.forward.x);
  const Widened<T> dy = input(call.dy);
  const Widened<T> u = input(call.u);
  const Widened<T> by_x = output(call.by_x);
  const Widened<T> by_dy = output(call.by_dy);
  const Buffer shares(Device::cpu(), call.by_weight != nullptr ? g.batch * g.channels * sizeof(T) : 0);
  const Arrays<T> arrays{x.data(),    dy.data(),    u.data(),
                         by_x.data(), by_dy.data(), call.by_weight != nullptr ? shares.data<T>() : nullptr};
  parallel_for(g.sets(), kPasses * g.set_size(), [&](int64_t begin, int64_t end) {
    for (int64_t set = begin; set < end; ++set) differentiate_set(call.forward, arrays, set);
  });
  by_x.commit();
  by_dy.commit();
  if (call.by_weight == nullptr) return;
  std::vector<double> totals(g.channels);
  for (int64_t sample = 0; sample < g.batch; ++sample) {
    for (int64_t c = 0; c < g.channels; ++c) totals[c] += arrays.by_weight[sample * g.channels + c];
  }
  std::ranges::copy(totals, static_cast<T*>(call.by_weight));
}

}  // namespace
}  // namespace cpu

void NormalizeSecondGrad::on_cpu() const {
  cpu::visit_real(forward.dtype, [&]<class T>(T) { cpu::differentiate<T>(*this); });
}

}  // namespace lockstep::kernels
