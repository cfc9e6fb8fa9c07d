#pragma once

// Adafactor's arithmetic, and its two small stages, for both backends. A `Team` is as in settle.h.

#include <limits>

#include <lockstep/kernels/calls/adafactor.h>
#include <lockstep/kernels/calls/update_formulas.h>

namespace lockstep::kernels {

/// The same rectangle in each of some consecutive matrices. Its rows are consecutive lines of the stack.
struct MatrixTile {
  int64_t slot;
  int64_t first_matrix;
  int64_t first_line;
  int64_t row_tile;
  int64_t column_tile;
  int matrices;
  int rows;  ///< per matrix
  int columns;

  LOCKSTEP_HD int lines() const { return matrices * rows; }
  LOCKSTEP_HD int64_t first_column() const { return column_tile * kTileColumns; }
};

LOCKSTEP_HD MatrixTile find_tile(const ApplyAdafactor& call, int64_t number) {
  const int64_t slot = find_owner(call.factored, call.size, &FactoredSlot::first_tile, number);
  const FactoredSlot& f = call.factored[slot];
  const int64_t band = (number - f.first_tile) / f.column_tiles;
  const int64_t column_tile = (number - f.first_tile) % f.column_tiles;
  const int64_t row_tile = band % f.row_tiles;
  const int64_t matrix = band / f.row_tiles * f.matrices_per_tile;
  const auto at_most = [](int64_t rest, int64_t limit) {
    return static_cast<int>(rest < limit ? rest : limit);
  };
  return {.slot = slot,
          .first_matrix = matrix,
          .first_line = matrix * f.rows + row_tile * kTileRows,
          .row_tile = row_tile,
          .column_tile = column_tile,
          .matrices = at_most(f.matrices - matrix, f.matrices_per_tile),
          .rows = at_most(f.rows - row_tile * kTileRows, kTileRows),
          .columns = at_most(f.columns - column_tile * kTileColumns, kTileColumns)};
}

template <class T>
LOCKSTEP_HD T inverse_root(T x) {
#ifdef __CUDA_ARCH__
  return rsqrt(x);
#else
  return 1 / std::sqrt(x);
#endif
}

template <class T>
LOCKSTEP_HD double squared(T x) {
  return double{x} * double{x};
}

/// Moves a moment towards the mean of `count` squares. It stays positive and finite, and so can be summed and
/// divided by, whatever finite gradient came.
template <class T>
LOCKSTEP_HD void blend(T& moment, double squares, int64_t count, const Coefficients<double>& c) {
  constexpr double kLeast = std::numeric_limits<T>::min();
  constexpr double kMost = std::is_same_v<T, float> ? std::numeric_limits<float>::max() : 0x1p960;
  const double next = c.keep2 * moment + c.take2 * (squares / static_cast<double>(count) + c.eps);
  moment = static_cast<T>(next < kLeast ? kLeast : next > kMost ? kMost : next);
}

/// One parameter, as the stages see it.
template <class T>
struct Factors {
  const Slot& slot;
  const FactoredSlot& f;
  const Coefficients<double>& c;
  double* scratch;

  LOCKSTEP_HD Factors(const ApplyAdafactor& call, const MatrixTile& tile)
      : slot(call.slots[tile.slot]),
        f(call.factored[tile.slot]),
        c(call.coefficients[tile.slot]),
        scratch(call.scratch) {}

  LOCKSTEP_HD T* row_moments() const { return static_cast<T*>(f.row_moment); }
  LOCKSTEP_HD T* column_moments() const { return static_cast<T*>(slot.second_moment); }

  // These take a tile's sum of squared gradients along a line, and along a column of a matrix.

  LOCKSTEP_HD void add_row(const MatrixTile& tile, int64_t line, double squares) const {
    if (f.column_tiles == 1) return blend(row_moments()[line], squares, f.columns, c);
    scratch[f.row_parts + line * f.column_tiles + tile.column_tile] = squares;
  }

  LOCKSTEP_HD void add_column(const MatrixTile& tile, int64_t matrix, int64_t column, double squares) const {
    if (f.row_tiles == 1) return blend(column_moments()[matrix * f.columns + column], squares, f.rows, c);
    scratch[f.column_parts + (matrix * f.row_tiles + tile.row_tile) * f.columns + column] = squares;
  }

  /// Every `step`-th row's share in the mean of a matrix's row moments.
  LOCKSTEP_HD double row_mean(int64_t matrix, int64_t first = 0, int64_t step = 1) const {
    double sum = 0;
    for (int64_t row = first; row < f.rows; row += step) sum += row_moments()[matrix * f.rows + row];
    return sum / static_cast<double>(f.rows);
  }

  /// The update is the gradient times this and the inverse root of its column's moment. The two roots are
  /// taken apart, because the quotient of the moments may not fit a T.
  LOCKSTEP_HD T row_factor(int64_t matrix, int64_t line) const {
    if (f.row_moment == nullptr) return 1;
    const double mean = f.rows <= kFewRows ? row_mean(matrix) : scratch[f.row_means + matrix];
    return std::sqrt(static_cast<T>(mean)) * inverse_root(row_moments()[line]);
  }
};

/// Stage 2. A matrix's tiles share out its columns, and the first takes its rows.
template <class T, class Team>
LOCKSTEP_KERNEL_CODE void join_tiles(const Team& team, const Factors<T>& p, const MatrixTile& tile) {
  const FactoredSlot& f = p.f;
  const int64_t position = tile.row_tile * f.column_tiles + tile.column_tile;
  if (f.row_tiles > 1) {
    const int64_t share = round_up(ceil_div(f.columns, f.row_tiles * f.column_tiles), 32);
    const int64_t end = (position + 1) * share < f.columns ? (position + 1) * share : f.columns;
    const double* parts = p.scratch + f.column_parts + tile.first_matrix * f.row_tiles * f.columns;
    for (int64_t column = position * share + team.lane(); column < end; column += team.size()) {
      double squares = 0;
      for (int64_t part = 0; part < f.row_tiles; ++part) squares += parts[part * f.columns + column];
      blend(p.column_moments()[tile.first_matrix * f.columns + column], squares, f.rows, p.c);
    }
  }
  if (position != 0 || f.row_moment == nullptr) return;
  if (f.column_tiles > 1) {
    const int64_t end = tile.first_line + tile.matrices * f.rows;
    for (int64_t line = tile.first_line + team.lane(); line < end; line += team.size()) {
      const double* parts = p.scratch + f.row_parts + line * f.column_tiles;
      double squares = 0;
      for (int64_t part = 0; part < f.column_tiles; ++part) squares += parts[part];
      blend(p.row_moments()[line], squares, f.columns, p.c);
    }
    team.sync();
  }
  if (f.rows <= kFewRows) return;
  double* means = p.scratch + f.row_means + tile.first_matrix;
  if (f.row_tiles == 1) {
    for (int m = team.lane(); m < tile.matrices; m += team.size())
      means[m] = p.row_mean(tile.first_matrix + m);
    return;
  }
  const double mean = team.reduce(p.row_mean(tile.first_matrix, team.lane(), team.size()),
                                  [](double a, double b) { return a + b; });
  if (team.lane() == 0) *means = mean;
}

/// Stage 4, for one slot.
template <class Team>
LOCKSTEP_KERNEL_CODE void scale_step(const Team& team, const ApplyAdafactor& call, int64_t index) {
  Coefficients<double>& c = call.coefficients[index];
  if (!c.active) return;
  const FactoredSlot& f = call.factored[index];
  TileSums sums{};
  for (int64_t i = team.lane(); i < f.tiles; i += team.size()) sums = sums + call.tile_sums[f.first_tile + i];
  sums = team.reduce(sums, [](TileSums a, TileSums b) { return a + b; });
  if (team.lane() != 0) return;
  const Slot& slot = call.slots[index];
  const Hyperparameters& h = call.groups[slot.group];
  const auto root_mean = [&](double squares) { return std::sqrt(squares / static_cast<double>(slot.numel)); };
  const double scale =
      h.adafactor.scale_parameter != 0 ? std::fmax(h.adafactor.least_scale, root_mean(sums.weight)) : 1;
  const double lr = c.step_size * scale;
  c.decay = h.weight_decay * lr;
  c.step_size = lr / std::fmax(1.0, root_mean(sums.update) / h.adafactor.clip_threshold);
}

/// Stage 5, for one element.
template <bool Momentum, class T>
LOCKSTEP_HD void apply_adafactor(const Coefficients<T>& c, T update, T& weight, T& momentum) {
  T step = update * c.step_size;
  if constexpr (Momentum) step = momentum = c.keep1 * momentum + c.take1 * step;
  weight -= step + weighted(weight, c.decay);
}

}  // namespace lockstep::kernels
