#include <lockstep/kernels/calls/row_norm.h>
#include <lockstep/kernels/cuda/pack.cuh>
#include <lockstep/kernels/cuda/reduce_lines.cuh>

namespace lockstep::kernels {
namespace cuda {
namespace {

constexpr int kN = RowNorm::kPack;
constexpr int kPacks = RowNorm::kMostColumns / (kBlock * kN);
static_assert(team_size(RowNorm::kMostColumns / kN) == kBlock && team_size(kPacks * 8 + 1) == 16,
              "a team's members have at most kPacks each");

using Four = Pack<float, kN>;
/// A member's share of its team's row. It has the same columns in every row.
using Share = Four[kPacks];

/// Calls `body(p, column)` for each of a member's packs.
template <class Body>
LOCKSTEP_KERNEL_CODE void for_each_own(const Team& team, int columns, const Body& body) {
  LOCKSTEP_UNROLL
  for (int p = 0; p < kPacks; ++p) {
    const int column = (p * team.size() + team.lane()) * kN;
    if (column < columns) body(p, column);
  }
}

/// The mean over the row of `term(p, k)`.
template <class Term>
LOCKSTEP_KERNEL_CODE float row_mean(const Team& team, int columns, const Term& term) {
  float sum = 0;
  for_each_own(team, columns, [&](int p, int /*column*/) {
    LOCKSTEP_UNROLL
    for (int k = 0; k < kN; ++k) sum += term(p, k);
  });
  return team.sum(sum) / static_cast<float>(columns);
}

LOCKSTEP_KERNEL_CODE Four load_input(const RowNorm& call, int64_t at) {
  const Normalize& norm = call.norm;
  if (call.terms[0].data == nullptr) return load_narrow<kN>(norm.x, norm.dtype, at);
  Four x = load_narrow<kN>(call.terms[0].data, call.terms[0].dtype, at);
  const Four second = load_narrow<kN>(call.terms[1].data, call.terms[1].dtype, at);
  // The gradient will see the sum as it is stored.
  LOCKSTEP_UNROLL
  for (int k = 0; k < kN; ++k) {
    x[k] += second[k];
    if (norm.dtype == DType::F16) x[k] = convert<float>(convert<Half>(x[k]));
    if (norm.dtype == DType::BF16) x[k] = convert<float>(convert<BFloat16>(x[k]));
  }
  store_narrow(const_cast<void*>(norm.x), norm.dtype, at, x);
  return x;
}

LOCKSTEP_KERNEL __launch_bounds__(kBlock) row_norm_kernel(RowNorm call, int size) {
  const Normalize& norm = call.norm;
  const Team team(size);
  const auto columns = static_cast<int>(norm.geometry.channels);
  for (int64_t row = team.index(); row < norm.geometry.batch; row += team.count()) {
    Share x = {};
    for_each_own(team, columns, [&](int p, int column) { x[p] = load_input(call, row * columns + column); });
    const auto moments_times = [&](float shrink) {
      const auto mean_from = [&](float origin) {
        return norm.centred ? row_mean(team, columns, [&](int p, int k) { return x[p][k] * shrink - origin; })
                            : 0;
      };
      const float estimate = mean_from(0);
      const float distance = mean_from(estimate);
      return Moments<float>::around(estimate, distance, row_mean(team, columns, [&](int p, int k) {
                                      return (x[p][k] * shrink - estimate) * (x[p][k] * shrink - estimate);
                                    }));
    };
    float shrink = 1;
    Moments<float> moments = moments_times(shrink);
    if (!std::isfinite(moments.variance)) moments = moments_times(shrink = Normalize::shrink_factor<float>());
    const float mean = moments.mean / shrink;
    const float scale = norm.inverse_std_of(moments.variance, shrink);
    if (team.lane() == 0) norm.write_statistics(row, mean, moments.variance, shrink);
    for_each_own(team, columns, [&](int p, int column) {
      const Four weight = load_pack_or<float, kN>(norm.weight, column, 1);
      Four y = load_pack_or<float, kN>(norm.bias, column, 0);
      LOCKSTEP_UNROLL
      for (int k = 0; k < kN; ++k) y[k] += (x[p][k] - mean) * scale * weight[k];
      if (norm.y != nullptr) store_narrow(norm.y, norm.dtype, row * columns + column, y);
      if (call.narrow_y.data != nullptr)
        store_narrow(call.narrow_y.data, call.narrow_y.dtype, row * columns + column, y);
    });
  }
}

// With g = dy * weight and z the normalised x, dx = (g - mean(g) - z * mean(g * z)) / deviation. A team sums
// the weight's and the bias's gradients over its own rows, and leaves them in partials[teams, 2, columns].
LOCKSTEP_KERNEL __launch_bounds__(kBlock)
    row_norm_grad_kernel(RowNormGrad call, int size, int64_t teams, float* partials) {
  const Normalize& norm = call.forward;
  const Team team(size);
  if (team.index() >= teams) return;
  const auto columns = static_cast<int>(norm.geometry.channels);
  Share dweight = {};
  Share dbias = {};
  for (int64_t row = team.index(); row < norm.geometry.batch; row += teams) {
    const float mean = static_cast<const float*>(norm.mean)[row];
    const float scale = static_cast<const float*>(norm.inverse_std)[row];
    Share z = {};
    Share g = {};
    for_each_own(team, columns, [&](int p, int column) {
      z[p] = load_narrow<kN>(norm.x, norm.dtype, row * columns + column);
      g[p] = load_narrow<kN>(call.dy.data, call.dy.dtype, row * columns + column);
      const Four weight = load_pack_or<float, kN>(norm.weight, column, 1);
      LOCKSTEP_UNROLL
      for (int k = 0; k < kN; ++k) {
        z[p][k] = (z[p][k] - mean) * scale;
        dweight[p][k] += g[p][k] * z[p][k];
        dbias[p][k] += g[p][k];
        g[p][k] *= weight[k];
      }
    });
    if (call.dx == nullptr) continue;
    const float mean_g = norm.centred ? row_mean(team, columns, [&](int p, int k) { return g[p][k]; }) : 0;
    const float mean_gz = row_mean(team, columns, [&](int p, int k) { return g[p][k] * z[p][k]; });
    for_each_own(team, columns, [&](int p, int column) {
      const int64_t at = row * columns + column;
      Four dx = call.waiting != nullptr ? load_narrow<kN>(call.waiting, norm.dtype, at) : Four{};
      LOCKSTEP_UNROLL
      for (int k = 0; k < kN; ++k) dx[k] += (g[p][k] - mean_g - z[p][k] * mean_gz) * scale;
      store_narrow(call.dx, norm.dtype, at, dx);
      if (call.narrow_dx.data != nullptr) store_narrow(call.narrow_dx.data, call.narrow_dx.dtype, at, dx);
    });
  }
  if (partials == nullptr) return;
  for_each_own(team, columns, [&](int p, int column) {
    store_pack<float>(partials, 2 * team.index() * columns + column, dweight[p]);
    store_pack<float>(partials, (2 * team.index() + 1) * columns + column, dbias[p]);
  });
}

/// The source and the sink of the sum over the teams. A line is a pack of the weight's or the bias's
/// gradient.
struct TeamSums {
  using State = Four;
  const float* partials;
  int64_t columns;
  void* dweight;
  void* dbias;

  LOCKSTEP_KERNEL_CODE State operator()(int64_t /*outer*/, int64_t team, int64_t line) const {
    return load_pack<float, kN>(partials, 2 * team * columns + line * kN);
  }
  LOCKSTEP_KERNEL_CODE State none() const { return {}; }
  LOCKSTEP_KERNEL_CODE State merge(State a, State b) const {
    LOCKSTEP_UNROLL
    for (int k = 0; k < kN; ++k) a[k] += b[k];
    return a;
  }
  LOCKSTEP_KERNEL_CODE void write(int64_t line, State sums) const {
    store_pack<float>(line * kN < columns ? dweight : dbias, line * kN % columns, sums);
  }
};

}  // namespace
}  // namespace cuda

void RowNorm::on_cuda(cuda::Stream& stream) const {
  const int size = cuda::team_size(norm.geometry.channels / kPack);
  cuda::launch<cuda::row_norm_kernel>(cuda::grid_of_teams(stream, norm.geometry.batch, size), stream, *this,
                                      size);
}

// The number of teams depends on the shape alone, and so does the order of the sums.
void RowNormGrad::on_cuda(cuda::Stream& stream) const {
  using namespace cuda;
  constexpr int64_t kThreads = 1 << 16;
  constexpr int64_t kFewestRowsPerTeam = 4;
  const int64_t columns = forward.geometry.channels;
  const int size = team_size(columns / kN);
  const int64_t teams = std::min(kThreads / size, ceil_div(forward.geometry.batch, kFewestRowsPerTeam));
  const int threads = std::max(size, kWarp);
  const Buffer partials(stream.device(), dweight != nullptr ? teams * 2 * columns * sizeof(float) : 0);
  launch<row_norm_grad_kernel>({ceil_div(teams * size, threads), threads}, stream, *this, size, teams,
                               dweight != nullptr ? partials.data<float>() : nullptr);
  if (dweight == nullptr) return;
  const TeamSums sums{partials.data<float>(), columns, dweight, dbias};
  reduce_lines(stream, {1, teams, 2 * columns / kN}, sums, sums);
}

}  // namespace lockstep::kernels
