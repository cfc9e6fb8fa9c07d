#include <algorithm>

#include <lockstep/kernels/calls/gelu_bias_grad.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/vector_math.h>

namespace lockstep::kernels {
namespace cpu {
namespace {

/// A thread takes strips of so many columns from top to bottom, so no sum is shared.
constexpr int64_t kStrip = 256;

template <class Formula, class T>
void gelu_bias_grad(const GeluBiasGrad& call) {
  parallel_for(ceil_div(call.columns, kStrip), call.rows * kStrip, [&](int64_t begin, int64_t end) {
    alignas(64) T room[3][kStrip];
    for (int64_t first = begin * kStrip; first < end * kStrip; first += kStrip) {
      const Tile tile{.columns = std::min(kStrip, call.columns - first)};
      double sums[kStrip] = {};
      for (int64_t at = first; at < call.rows * call.columns; at += call.columns) {
        const T* x = view_tile(room[0], advance(call.x, call.dtype, at), call.dtype, tile);
        const T* dy = view_tile(room[1], advance(call.dy, call.dtype, at), call.dtype, tile);
        T* dx = room[2];
#pragma omp simd
        for (int64_t i = 0; i < tile.columns; ++i) dx[i] = Formula::apply(dy[i], x[i]);
        for (int64_t i = 0; i < tile.columns; ++i) sums[i] += dx[i];
        store_tile(advance(call.dx, call.dtype, at), call.dtype, tile, dx);
      }
      std::copy_n(sums, tile.columns, static_cast<T*>(call.dbias) + first);
    }
  });
}

}  // namespace
}  // namespace cpu

void GeluBiasGrad::on_cpu() const {
  cpu::visit_real(dtype, [&]<class T>(T) {
    is_tanh ? cpu::gelu_bias_grad<formula::GeluTanhGrad, T>(*this)
            : cpu::gelu_bias_grad<formula::GeluGrad, T>(*this);
  });
}

}  // namespace lockstep::kernels
