#include <lockstep/kernels/calls/rotary.h>
#include <lockstep/kernels/cuda/launch.cuh>
#include <lockstep/kernels/cuda/pack.cuh>

namespace lockstep::kernels {
namespace cuda {
namespace {

// A thread moves two packs, which hold N pairs. The angles are shared by all heads, and stay in the cache.
template <class T, int N>
LOCKSTEP_KERNEL __launch_bounds__(kBlock) rotary_kernel(Rotary call) {
  using C = Compute<T>;
  const int64_t per_row = call.width / (2 * N);
  for (int64_t item = thread_index(); item < call.rows.numel * per_row; item += thread_count()) {
    int64_t starts[3];
    call.rows.locate(item / per_row, starts);
    const int64_t pair = item % per_row * N;
    const bool is_apart = pair < call.pairs && !call.interleaved;
    const int64_t first = is_apart ? pair : 2 * pair;
    const int64_t second = first + (is_apart ? call.pairs : N);
    auto a = load_pack<T, N>(call.x, starts[Rotary::kX] + first);
    auto b = load_pack<T, N>(call.x, starts[Rotary::kX] + second);
    if (pair < call.pairs) {
      const auto cos = load_pack<C, N>(call.cos, starts[Rotary::kAngles] + pair);
      const auto sin = load_pack<C, N>(call.sin, starts[Rotary::kAngles] + pair);
      const C sign = call.backwards ? -1 : 1;
      if (is_apart || N == 1) {
        LOCKSTEP_UNROLL
        for (int k = 0; k < N; ++k) Rotary::rotate(a[k], b[k], cos[k], sign * sin[k]);
      } else {
        LOCKSTEP_UNROLL
        for (int k = 0; k < N / 2; ++k) {
          Rotary::rotate(a[2 * k], a[2 * k + 1], cos[k], sign * sin[k]);
          Rotary::rotate(b[2 * k], b[2 * k + 1], cos[N / 2 + k], sign * sin[N / 2 + k]);
        }
      }
    }
    store_pack<T>(call.y, starts[Rotary::kY] + first, a);
    store_pack<T>(call.y, starts[Rotary::kY] + second, b);
  }
}

}  // namespace
}  // namespace cuda

void Rotary::on_cuda(cuda::Stream& stream) const {
  using namespace cuda;
  // A power of two divides all of these if it divides their bitwise or.
  visit_rows(dtype, width / 2 | pairs | rows.stride_bits(), aligned(x, cos, sin, y),
             [&]<class T, int N>(T, Width<N>) {
               launch<rotary_kernel<T, N>>(grid_for(stream, rows.numel * width / (2 * N)), stream, *this);
             });
}

}  // namespace lockstep::kernels
