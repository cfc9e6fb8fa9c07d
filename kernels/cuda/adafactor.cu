// Adafactor's five stages. A block takes one tile at a time, and finds its tensor in the table on the device,
// so the number of launches does not depend on the number of tensors.

#include <lockstep/kernels/calls/adafactor_formulas.h>
#include <lockstep/kernels/cuda/pack.cuh>
#include <lockstep/kernels/cuda/team.cuh>

namespace lockstep::kernels {
namespace cuda {
namespace {

/// Calls `body(factors, tile, tile's number)` for this block's tiles, unless the step leaves them alone.
template <class Body>
LOCKSTEP_KERNEL_CODE void for_each_tile(const ApplyAdafactor& call, const Body& body) {
  for (int64_t number = blockIdx.x; number < call.tiles; number += gridDim.x) {
    const MatrixTile tile = find_tile(call, number);
    if (!call.coefficients[tile.slot].active) continue;
    call.slots[tile.slot].dtype == DType::F64 ? body(Factors<double>(call, tile), tile, number)
                                              : body(Factors<float>(call, tile), tile, number);
  }
}

/// Whether every line of every array starts on a pack.
template <class T>
LOCKSTEP_KERNEL_CODE bool is_packed(const Factors<T>& p) {
  const Slot& slot = p.slot;
  return p.f.columns % kPackWidth<T> == 0 &&
         aligned(slot.weight, slot.grad, slot.first_moment, slot.second_moment, slot.copy);
}

/// Calls `body(team, matrix, line)` for each line. A team is at most a warp, so that it needs no barrier, and
/// smaller for short lines, so that a warp's accesses stay dense.
template <class Body>
LOCKSTEP_KERNEL_CODE void for_each_line(const MatrixTile& tile, const Body& body) {
  const int wanted = team_size(tile.columns);
  const Team team(wanted < kWarp ? wanted : kWarp);
  for (int i = static_cast<int>(threadIdx.x) / team.size(); i < tile.lines(); i += kBlock / team.size())
    body(team, tile.first_matrix + i / tile.rows, tile.first_line + i);
}

template <class T>
LOCKSTEP_KERNEL_CODE void sum_rows(const Factors<T>& p, const MatrixTile& tile, bool packed) {
  const T factor = static_cast<T>(p.c.grad_factor);
  for_each_line(tile, [&](const Team& team, int64_t /*matrix*/, int64_t line) {
    const T* grad = static_cast<const T*>(p.slot.grad) + line * p.f.columns + tile.first_column();
    double squares = 0;
    for_each_pack<kPackWidth<T>>(team.lane(), team.size(), tile.columns, packed,
                                 [&]<int N>(Width<N>, int64_t j) {
                                   const auto g = load_pack<T, N>(grad, j);
                                   LOCKSTEP_UNROLL
                                   for (int k = 0; k < N; ++k) squares += squared(g[k] * factor);
                                 });
    squares = team.sum(squares);
    if (team.lane() == 0) p.add_row(tile, line, squares);
  });
}

// A thread walks down a pack of columns, beside its neighbours.
template <class T>
LOCKSTEP_KERNEL_CODE void sum_columns(const Factors<T>& p, const MatrixTile& tile, bool packed) {
  const T factor = static_cast<T>(p.c.grad_factor);
  const int64_t stride = p.f.columns;
  const auto walk = [&]<int N>(Width<N>, int64_t i) {
    const int matrix = static_cast<int>(i) / tile.columns;
    const int64_t column = tile.first_column() + static_cast<int>(i) % tile.columns;
    const T* grad =
        static_cast<const T*>(p.slot.grad) + (tile.first_line + matrix * tile.rows) * stride + column;
    double squares[N] = {};
    for (int row = 0; row < tile.rows; ++row) {
      const auto g = load_pack<T, N>(grad, row * stride);
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) squares[k] += squared(g[k] * factor);
    }
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) p.add_column(tile, tile.first_matrix + matrix, column + k, squares[k]);
  };
  for_each_pack<kPackWidth<T>>(threadIdx.x, kBlock, tile.matrices * tile.columns, packed, walk);
}

// Reads the gradient twice. Each sum has its own place, so no atomics disturb the order.
LOCKSTEP_KERNEL __launch_bounds__(kBlock, 2) sum_squares_kernel(ApplyAdafactor call) {
  for_each_tile(call, [](const auto& p, const MatrixTile& tile, int64_t /*number*/) {
    const bool packed = is_packed(p);
    if (p.row_moments() != nullptr) sum_rows(p, tile, packed);
    sum_columns(p, tile, packed);
  });
}

LOCKSTEP_KERNEL __launch_bounds__(kBlock, 2) join_tiles_kernel(ApplyAdafactor call) {
  for_each_tile(call, [](const auto& p, const MatrixTile& tile, int64_t /*number*/) {
    join_tiles(Team(kBlock), p, tile);
  });
}

/// Calls `body(offset, pack of the update before it is scaled)` for all of a tile. The columns' moments are
/// read again for every line, from the L1 cache.
template <class T, class Body>
LOCKSTEP_KERNEL_CODE void for_each_update(const Factors<T>& p, const MatrixTile& tile, const Body& body) {
  const T factor = static_cast<T>(p.c.grad_factor);
  const bool packed = is_packed(p);
  const void* grad = p.slot.grad;
  for_each_line(tile, [&](const Team& team, int64_t matrix, int64_t line) {
    const int64_t first = line * p.f.columns + tile.first_column();
    const T* moments = p.column_moments() + matrix * p.f.columns + tile.first_column();
    const T row_factor = p.row_factor(matrix, line);
    for_each_pack<kPackWidth<T>>(team.lane(), team.size(), tile.columns, packed,
                                 [&]<int N>(Width<N>, int64_t j) {
                                   auto update = load_pack<T, N>(grad, first + j);
                                   const auto moment = load_pack<T, N>(moments, j);
                                   LOCKSTEP_UNROLL
                                   for (int k = 0; k < N; ++k)
                                     update[k] = update[k] * factor * inverse_root(moment[k]) * row_factor;
                                   body(first + j, update);
                                 });
  });
}

// Reads 8 bytes per parameter.
LOCKSTEP_KERNEL __launch_bounds__(kBlock, 2) measure_update_kernel(ApplyAdafactor call) {
  for_each_tile(call, [&]<class T>(const Factors<T>& p, const MatrixTile& tile, int64_t number) {
    TileSums sums{};
    const void* weights = p.slot.weight;
    for_each_update(p, tile, [&]<int N>(int64_t offset, const Pack<T, N>& update) {
      const auto weight = load_pack<T, N>(weights, offset);
      LOCKSTEP_UNROLL
      for (int k = 0; k < N; ++k) sums = sums + TileSums{squared(update[k]), squared(weight[k])};
    });
    sums = Team(kBlock).sum(sums);
    if (threadIdx.x == 0) call.tile_sums[number] = sums;
  });
}

// A warp per tensor, which reads two numbers per tile.
LOCKSTEP_KERNEL __launch_bounds__(kBlock) scale_steps_kernel(ApplyAdafactor call) {
  const Team team(kWarp);
  for (int64_t slot = team.index(); slot < call.size; slot += team.count()) scale_step(team, call, slot);
}

template <bool Momentum, class T>
LOCKSTEP_KERNEL_CODE void update_tile(const Factors<T>& p, const MatrixTile& tile) {
  const Coefficients<T> c = narrow<T>(p.c);
  const Slot slot = p.slot;
  for_each_update(p, tile, [&]<int N>(int64_t offset, const Pack<T, N>& update) {
    auto weight = load_pack<T, N>(slot.weight, offset);
    Pack<T, N> momentum{};
    if constexpr (Momentum) momentum = load_pack<T, N>(slot.first_moment, offset);
    LOCKSTEP_UNROLL
    for (int k = 0; k < N; ++k) apply_adafactor<Momentum>(c, update[k], weight[k], momentum[k]);
    store_pack<T>(slot.weight, offset, weight);
    if constexpr (Momentum) store_pack<T>(slot.first_moment, offset, momentum);
    if (slot.copy == nullptr) return;
    slot.copy_dtype == DType::F16 ? store_pack<Half>(slot.copy, offset, weight)
                                  : store_pack<BFloat16>(slot.copy, offset, weight);
  });
}

// Without momentum, reads 8 bytes per parameter and writes 6.
LOCKSTEP_KERNEL __launch_bounds__(kBlock, 2) apply_adafactor_kernel(ApplyAdafactor call) {
  for_each_tile(call, [](const auto& p, const MatrixTile& tile, int64_t /*number*/) {
    p.slot.first_moment != nullptr ? update_tile<true>(p, tile) : update_tile<false>(p, tile);
  });
}

void adafactor(const ApplyAdafactor& call, const Stream& stream) {
  if (call.tiles == 0) return;
  // Tiles differ in size, so each gets a block of its own and the hardware balances them.
  const Grid tiles{.blocks = std::min<int64_t>(call.tiles, 1 << 20), .threads = kBlock};
  launch<sum_squares_kernel>(tiles, stream, call);
  launch<join_tiles_kernel>(tiles, stream, call);
  launch<measure_update_kernel>(tiles, stream, call);
  launch<scale_steps_kernel>(grid_of_teams(stream, call.size, kWarp), stream, call);
  launch<apply_adafactor_kernel>(tiles, stream, call);
}

}  // namespace
}  // namespace cuda

void ApplyAdafactor::on_cuda(cuda::Stream& stream) const { cuda::adafactor(*this, stream); }

}  // namespace lockstep::kernels
