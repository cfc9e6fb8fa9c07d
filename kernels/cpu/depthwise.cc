#include <algorithm>

#include <lockstep/kernels/cpu/bands.h>
#include <lockstep/kernels/cpu/depthwise.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/vector.h>

namespace lockstep::kernels::cpu {
namespace {

using Result = Convolution::Result;

/// Where a weight lies in [strips, taps, kBandLanes].
int64_t lane_offset(int64_t channel, int64_t tap, int64_t taps) {
  return (channel / kBandLanes * taps + tap) * kBandLanes + channel % kBandLanes;
}

template <class T>
void filter_band(const BandWalk& walk, const Band& from, const Band& to, const T* weights, const T* in,
                 T* out) {
  for (int64_t row = to.row; row < to.row + to.rows; ++row) {
    for (int64_t column = 0; column < to.width; ++column, out += to.lanes) {
      constexpr int kVectors = kBandLanes / kLanes<T>;
      typename Simd<T>::Vector sums[kVectors] = {};
      walk.for_each_tap(from, row, column, [&](int64_t tap, int64_t offset) {
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v)
          sums[v] += Simd<T>::load(in + offset + v * kLanes<T>) *
                     Simd<T>::load(weights + tap * kBandLanes + v * kLanes<T>);
      });
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) Simd<T>::store(out + v * kLanes<T>, sums[v]);
    }
  }
}

/// y from x, or x from y.
template <class T>
void filter(const Convolution& call, const BandWalk& walk) {
  const int64_t taps = call.geometry.taps();
  const auto w = Widened<T>::input(call.w, call.dtype, call.geometry.groups * taps);
  std::vector<T> weights(walk.strips() * taps * kBandLanes);
  for (int64_t c = 0; c < call.geometry.groups; ++c) {
    for (int64_t tap = 0; tap < taps; ++tap) weights[lane_offset(c, tap, taps)] = w.data()[c * taps + tap];
  }
  const bool is_forward = call.result == Result::Y;
  parallel_for(walk.jobs(), walk.cost(), [&](int64_t begin, int64_t end) {
    std::vector<T> in;
    std::vector<T> out;
    for (int64_t job = begin; job < end; ++job) {
      const Band from = walk.read(job);
      const Band to = walk.written(job);
      filter_band(walk, from, to, &weights[to.channel * taps],
                  walk.load(in, is_forward ? call.x : call.y, call.dtype, from), BandWalk::room(out, to));
      walk.store(is_forward ? call.y : call.x, call.dtype, to, out.data());
    }
  });
}

template <class T>
void correlate_band(const BandWalk& walk, const Band& from, const Band& to, const T* x, const T* y, T* sums) {
  for (int64_t row = to.row; row < to.row + to.rows; ++row) {
    for (int64_t column = 0; column < to.width; ++column, y += to.lanes) {
      T factors[kBandLanes];
      std::copy_n(y, kBandLanes, factors);
      walk.for_each_tap(from, row, column, [&](int64_t tap, int64_t offset) {
#pragma omp simd
        for (int64_t i = 0; i < kBandLanes; ++i) sums[tap * kBandLanes + i] += x[offset + i] * factors[i];
      });
    }
  }
}

/// Each job has sums of its own, which meet in a fixed order.
template <class T>
void weight_gradient(const Convolution& call, const BandWalk& walk) {
  const int64_t taps = call.geometry.taps();
  const int64_t size = taps * kBandLanes;
  const Buffer partial(runtime(), walk.jobs() * size * sizeof(T));
  parallel_for(walk.jobs(), walk.cost(), [&](int64_t begin, int64_t end) {
    std::vector<T> x;
    std::vector<T> y;
    for (int64_t job = begin; job < end; ++job) {
      const Band from = walk.read(job);
      const Band to = walk.written(job);
      T* sums = partial.data<T>() + job * size;
      std::fill_n(sums, size, T{0});
      correlate_band(walk, from, to, walk.load(x, call.x, call.dtype, from),
                     walk.load(y, call.y, call.dtype, to), sums);
    }
  });
  parallel_for(walk.strips(), walk.jobs() / walk.strips() * size, [&](int64_t begin, int64_t end) {
    for (int64_t strip = begin; strip < end; ++strip) {
      std::vector<double> totals(size);
      for (int64_t job = strip; job < walk.jobs(); job += walk.strips()) {
        for (int64_t i = 0; i < size; ++i) totals[i] += partial.data<T>()[job * size + i];
      }
      const Band band = walk.written(strip);
      for (int64_t i = 0; i < band.lanes * taps; ++i)
        store(call.w, call.dtype, band.channel * taps + i, totals[lane_offset(i / taps, i % taps, taps)]);
    }
  });
}

}  // namespace

void convolve_depthwise(const Convolution& call) {
  const ConvGeometry& g = call.geometry;
  const BandWalk walk(g.batch, g.groups, g.channels_last, g.rows, g.columns, call.result == Result::X);
  visit_real(call.dtype, [&]<class T>(T) {
    call.result == Result::W ? weight_gradient<T>(call, walk) : filter<T>(call, walk);
  });
}

}  // namespace lockstep::kernels::cpu
