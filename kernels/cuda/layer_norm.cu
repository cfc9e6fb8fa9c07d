#include <lockstep/kernels/cuda/layer_norm.h>
#include <lockstep/kernels/cuda/pack.cuh>
#include <lockstep/kernels/cuda/team.cuh>

namespace lockstep::kernels::cuda {
namespace {

// Of a row's elements times `shrink`. All members of the team get the same bits.
template <class T, int N, class C>
LOCKSTEP_KERNEL_CODE Moments<C> row_moments(const Normalize& call, const Team& team, int64_t row, C shrink) {
  const int64_t columns = call.geometry.channels;
  const auto mean_of = [&](C sum) { return team.sum(sum) / static_cast<C>(columns); };
  C sum = 0;
  for (int64_t i = team.lane() * N; call.centred && i < columns; i += team.size() * N) {
    const auto x = load_pack<T, N>(call.x, row * columns + i);
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) sum += x[k] * shrink;
  }
  const C estimate = call.centred ? mean_of(sum) : 0;
  C distances = 0;
  C squares = 0;
  for (int64_t i = team.lane() * N; i < columns; i += team.size() * N) {
    const auto x = load_pack<T, N>(call.x, row * columns + i);
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) {
      const C distance = x[k] * shrink - estimate;
      distances += distance;
      squares += distance * distance;
    }
  }
  const C distance = call.centred ? mean_of(distances) : 0;
  return Moments<C>::around(estimate, distance, mean_of(squares));
}

// A team owns a row and rereads it from cache, so the accurate two-pass variance costs no memory traffic.
template <class T, int N>
LOCKSTEP_KERNEL __launch_bounds__(kBlock) layer_norm_kernel(Normalize call, int size) {
  using C = Compute<T>;
  const Team team(size);
  const int64_t columns = call.geometry.channels;
  for (int64_t row = team.index(); row < call.geometry.batch; row += team.count()) {
    C shrink = 1;
    Moments<C> moments = row_moments<T, N>(call, team, row, shrink);
    if (!std::isfinite(moments.variance))
      moments = row_moments<T, N>(call, team, row, shrink = Normalize::shrink_factor<C>());
    const C mean = moments.mean / shrink;
    const C scale = call.inverse_std_of(moments.variance, shrink);
    if (team.lane() == 0) call.write_statistics(row, mean, moments.variance, shrink);
    for (int64_t i = team.lane() * N; i < columns; i += size * N) {
      auto x = load_pack<T, N>(call.x, row * columns + i);
      const auto weight = load_pack_or<C, N>(call.weight, i, 1);
      const auto bias = load_pack_or<C, N>(call.bias, i, 0);
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) x[k] = (x[k] - mean) * scale * weight[k] + bias[k];
      store_pack<T>(call.y, row * columns + i, x);
    }
  }
}

}  // namespace

void layer_norm(const Normalize& call, const Stream& stream) {
  const NormGeometry& geometry = call.geometry;
  const bool packed = aligned(call.x, call.weight, call.bias, call.y);
  visit_rows(call.dtype, geometry.channels, packed, [&]<class T, int N>(T, Width<N>) {
    const int size = team_size(geometry.channels / N);
    launch<layer_norm_kernel<T, N>>(grid_of_teams(stream, geometry.batch, size), stream, call, size);
  });
}

namespace {

// With g = dy * weight and z the normalised x, dx = (g - mean(g) - z * mean(g * z)) / deviation. The two
// means stay in the team's registers.
template <class T, int N>
LOCKSTEP_KERNEL __launch_bounds__(kBlock) layer_norm_grad_kernel(NormalizeGrad call, int size) {
  using C = Compute<T>;
  const Normalize& forward = call.forward;
  const Team team(size);
  const int64_t columns = forward.geometry.channels;
  for (int64_t row = team.index(); row < forward.geometry.batch; row += team.count()) {
    const C mean = static_cast<const C*>(forward.mean)[row];
    const C scale = static_cast<const C*>(forward.inverse_std)[row];
    C sum_g = 0;
    C sum_gz = 0;
    for (int64_t i = team.lane() * N; i < columns; i += size * N) {
      const auto x = load_pack<T, N>(forward.x, row * columns + i);
      const auto dy = load_pack<T, N>(call.dy, row * columns + i);
      const auto weight = load_pack_or<C, N>(forward.weight, i, 1);
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) {
        sum_g += dy[k] * weight[k];
        sum_gz += dy[k] * weight[k] * ((x[k] - mean) * scale);
      }
    }
    const C mean_g = forward.centred ? team.sum(sum_g) / static_cast<C>(columns) : 0;
    const C mean_gz = team.sum(sum_gz) / static_cast<C>(columns);
    for (int64_t i = team.lane() * N; i < columns; i += size * N) {
      const auto x = load_pack<T, N>(forward.x, row * columns + i);
      auto dy = load_pack<T, N>(call.dy, row * columns + i);
      const auto weight = load_pack_or<C, N>(forward.weight, i, 1);
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k)
        dy[k] = (dy[k] * weight[k] - mean_g - (x[k] - mean) * scale * mean_gz) * scale;
      store_pack<T>(call.dx, row * columns + i, dy);
    }
  }
}

}  // namespace

void layer_norm_grad(const NormalizeGrad& call, const Stream& stream) {
  const NormGeometry& geometry = call.forward.geometry;
  const bool packed = aligned(call.forward.x, call.forward.weight, call.dy, call.dx);
  visit_rows(call.forward.dtype, geometry.channels, packed, [&]<class T, int N>(T, Width<N>) {
    const int size = team_size(geometry.channels / N);
    launch<layer_norm_grad_kernel<T, N>>(grid_of_teams(stream, geometry.batch, size), stream, call, size);
  });
}

}  // namespace lockstep::kernels::cuda
