#include <algorithm>

#include <lockstep/kernels/calls/pooling.h>
#include <lockstep/kernels/cpu/bands.h>
#include <lockstep/kernels/cpu/parallel.h>

namespace lockstep::kernels {
namespace cpu {
namespace {

using Kind = Pool::Kind;

/// `chosen` belongs to the band of windows, which is `from` for `Spread`, and `to` otherwise.
template <Kind K, class T>
void pool_band(const BandWalk& walk, const Band& from, const Band& to, T count, const T* in, T* chosen,
               T* out) {
  const T share = 1 / count;
  int64_t at = 0;
  for (int64_t row = to.row; row < to.row + to.rows; ++row) {
    for (int64_t column = 0; column < to.width; ++column, at += to.lanes) {
      T value[kBandLanes];
      T other[kBandLanes];
      for (int64_t i = 0; i < kBandLanes; ++i) Pool::start(K, value[i], other[i]);
      walk.for_each_tap(from, row, column, [&](int64_t tap, int64_t offset) {
        const T* taps = K == Kind::Spread ? chosen + offset : K == Kind::Select ? chosen + at : in + offset;
#pragma omp simd
        for (int64_t i = 0; i < kBandLanes; ++i)
          Pool::take(K, value[i], other[i], in[offset + i], static_cast<T>(tap), taps[i], share);
      });
#pragma omp simd
      for (int64_t i = 0; i < kBandLanes; ++i) out[at + i] = Pool::result(K, value[i], other[i], count);
      if constexpr (K == Kind::Max) std::copy_n(other, kBandLanes, chosen + at);
    }
  }
}

template <Kind K, class T>
void pool(const Pool& call) {
  const BandWalk walk(call.batch, call.channels, call.channels_last, call.rows, call.columns,
                      Pool::is_transposed(K));
  parallel_for(walk.jobs(), walk.cost(), [&](int64_t begin, int64_t end) {
    std::vector<T> in;
    std::vector<T> chosen;
    std::vector<T> out;
    for (int64_t job = begin; job < end; ++job) {
      const Band from = walk.read(job);
      const Band to = walk.written(job);
      if (K == Kind::Max) BandWalk::room(chosen, to);
      if (K == Kind::Select || K == Kind::Spread)
        walk.load(chosen, call.chosen, call.chosen_dtype(), K == Kind::Spread ? from : to);
      pool_band<K>(walk, from, to, static_cast<T>(call.taps()), walk.load(in, call.in, call.dtype, from),
                   chosen.data(), BandWalk::room(out, to));
      walk.store(call.out, call.dtype, to, out.data());
      if (K == Kind::Max) walk.store(call.chosen, call.chosen_dtype(), to, chosen.data());
    }
  });
}

}  // namespace
}  // namespace cpu

void Pool::on_cpu() const {
  cpu::visit_real(needs_doubles() ? DType::F64 : DType::F32, [&]<class T>(T) {
    using enum Kind;
    if (kind == Max) return cpu::pool<Max, T>(*this);
    if (kind == Select) return cpu::pool<Select, T>(*this);
    if (kind == Spread) return cpu::pool<Spread, T>(*this);
    kind == Average ? cpu::pool<Average, T>(*this) : cpu::pool<AverageGrad, T>(*this);
  });
}

}  // namespace lockstep::kernels
