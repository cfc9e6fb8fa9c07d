#include <algorithm>

#include <lockstep/kernels/calls/adafactor_formulas.h>
#include <lockstep/kernels/cpu/convert.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/single_thread.h>

namespace lockstep::kernels {
namespace cpu {
namespace {

/// Calls `body(factors, tile, tile's number)` for every tile that the step changes, in parallel.
template <class Body>
void for_each_tile(const ApplyAdafactor& call, int64_t cost, const Body& body) {
  parallel_for(call.tiles, cost, [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) {
      const MatrixTile tile = find_tile(call, number);
      if (!call.coefficients[tile.slot].active) continue;
      visit_real(call.slots[tile.slot].dtype,
                 [&]<class T>(T) { body(Factors<T>(call, tile), tile, number); });
    }
  });
}

template <class T>
void sum_squares(const Factors<T>& p, const MatrixTile& tile) {
  const T factor = static_cast<T>(p.c.grad_factor);
  alignas(64) double columns[kTileColumns];
  int64_t line = tile.first_line;
  for (int m = 0; m < tile.matrices; ++m) {
    std::fill_n(columns, tile.columns, 0);
    for (int r = 0; r < tile.rows; ++r, ++line) {
      const T* grad = static_cast<const T*>(p.slot.grad) + line * p.f.columns + tile.first_column();
      double row = 0;
#pragma omp simd reduction(+ : row)
      for (int j = 0; j < tile.columns; ++j) {
        const double square = squared(grad[j] * factor);
        columns[j] += square;
        row += square;
      }
      if (p.row_moments() != nullptr) p.add_row(tile, line, row);
    }
    for (int j = 0; j < tile.columns; ++j)
      p.add_column(tile, tile.first_matrix + m, tile.first_column() + j, columns[j]);
  }
}

/// Calls `body(offset of its first element, update)` for each line, where `update(j)` is not yet scaled.
template <class T, class Body>
void for_each_line(const Factors<T>& p, const MatrixTile& tile, const Body& body) {
  const T factor = static_cast<T>(p.c.grad_factor);
  alignas(64) T column_factors[kTileColumns];
  int64_t line = tile.first_line;
  for (int64_t matrix = tile.first_matrix; matrix < tile.first_matrix + tile.matrices; ++matrix) {
    const T* moments = p.column_moments() + matrix * p.f.columns + tile.first_column();
    std::transform(moments, moments + tile.columns, column_factors, [](T v) { return inverse_root(v); });
    for (int r = 0; r < tile.rows; ++r, ++line) {
      const int64_t offset = line * p.f.columns + tile.first_column();
      const T* grad = static_cast<const T*>(p.slot.grad) + offset;
      const T row_factor = p.row_factor(matrix, line);
      body(offset, [&](int j) { return grad[j] * factor * column_factors[j] * row_factor; });
    }
  }
}

template <class T>
TileSums measure(const Factors<T>& p, const MatrixTile& tile) {
  TileSums sums{};
  for_each_line(p, tile, [&](int64_t offset, const auto& update) {
    const T* weight = static_cast<const T*>(p.slot.weight) + offset;
    double updates = 0;
    double weights = 0;
#pragma omp simd reduction(+ : updates, weights)
    for (int j = 0; j < tile.columns; ++j) {
      updates += squared(update(j));
      weights += squared(weight[j]);
    }
    sums = sums + TileSums{updates, weights};
  });
  return sums;
}

template <bool Momentum, class T>
void apply(const Factors<T>& p, const MatrixTile& tile) {
  const Coefficients<T> c = narrow<T>(p.c);
  const Slot& slot = p.slot;
  T* const weight = static_cast<T*>(slot.weight);
  T* const momentum = static_cast<T*>(slot.first_moment);
  const auto write_copy = [&](int64_t offset, int64_t count) {
    if (slot.copy == nullptr) return;
    store_tile(advance(slot.copy, slot.copy_dtype, offset), slot.copy_dtype, {.columns = count},
               weight + offset);
  };
  const bool dense = p.f.column_tiles == 1;
  for_each_line(p, tile, [&](int64_t offset, const auto& update) {
#pragma omp simd
    for (int j = 0; j < tile.columns; ++j) {
      T m = Momentum ? momentum[offset + j] : 0;
      apply_adafactor<Momentum>(c, update(j), weight[offset + j], m);
      if constexpr (Momentum) momentum[offset + j] = m;
    }
    if (!dense) write_copy(offset, tile.columns);
  });
  if (dense) write_copy(tile.first_line * p.f.columns, int64_t{tile.lines()} * tile.columns);
}

}  // namespace
}  // namespace cpu

void ApplyAdafactor::on_cpu() const {
  if (tiles == 0) return;
  int64_t elements = 0;
  for (int64_t i = 0; i < size; ++i) elements += slots[i].numel;
  const int64_t cost = elements / tiles;

  cpu::for_each_tile(*this, cost,
                     [](const auto& p, const MatrixTile& tile, int64_t) { cpu::sum_squares(p, tile); });
  cpu::for_each_tile(*this, cost / kTileRows, [](const auto& p, const MatrixTile& tile, int64_t) {
    join_tiles(cpu::SingleThread{}, p, tile);
  });
  cpu::for_each_tile(*this, cost, [&](const auto& p, const MatrixTile& tile, int64_t number) {
    tile_sums[number] = cpu::measure(p, tile);
  });
  for (int64_t i = 0; i < size; ++i) scale_step(cpu::SingleThread{}, *this, i);
  cpu::for_each_tile(*this, cost, [](const auto& p, const MatrixTile& tile, int64_t) {
    p.slot.first_moment != nullptr ? cpu::apply<true>(p, tile) : cpu::apply<false>(p, tile);
  });
}

}  // namespace lockstep::kernels
