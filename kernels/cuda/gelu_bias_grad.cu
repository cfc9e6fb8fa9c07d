#include <lockstep/kernels/calls/gelu_bias_grad.h>
#include <lockstep/kernels/cuda/column_sums.cuh>

namespace lockstep::kernels {
namespace cuda {
namespace {

// The reduction loads each pack exactly once, so its source can write dx on the way.
template <class T, int N>
struct GeluSlopes {
  GeluBiasGrad call;

  LOCKSTEP_KERNEL_CODE Pack<Compute<T>, N> operator()(int64_t /*outer*/, int64_t row, int64_t pack) const {
    const int64_t at = row * call.columns + pack * N;
    const auto x = load_pack<T, N>(call.x, at);
    auto dy = load_pack<T, N>(call.dy, at);
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k)
      dy[k] =
          call.is_tanh ? formula::GeluTanhGrad::apply(dy[k], x[k]) : formula::GeluGrad::apply(dy[k], x[k]);
    store_pack<T>(call.dx, at, dy);
    return dy;
  }
};

}  // namespace
}  // namespace cuda

void GeluBiasGrad::on_cuda(cuda::Stream& stream) const {
  using namespace cuda;
  visit_rows(dtype, columns, aligned(x, dy, dx), [&]<class T, int N>(T, Width<N>) {
    reduce_lines(stream, {1, rows, columns / N}, GeluSlopes<T, N>{*this},
                 ColumnSums<Compute<T>, N>{dbias, compute_dtype(dtype)});
  });
}

}  // namespace lockstep::kernels
