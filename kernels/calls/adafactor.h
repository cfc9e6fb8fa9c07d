#pragma once

// Adafactor's part of a step, after the settlement. A parameter is seen as a stack of matrices, which are cut
// into tiles. The order of every sum depends on the shapes alone.

#include <lockstep/kernels/calls/update.h>
#include <lockstep/kernels/math/host_device.h>

namespace lockstep::kernels {

constexpr int64_t kTileRows = 128;
constexpr int64_t kTileColumns = 512;
/// The mean of so few row moments is computed where it is used, because for a stack of tiny matrices the
/// means would be as large as the parameter.
constexpr int64_t kFewRows = 8;

/// What goes with a `Slot`, whose second moment has one entry per column of each matrix. A vector is one row
/// without a row moment, which makes that the plain second moment.
struct FactoredSlot {
  void* row_moment = nullptr;
  int64_t matrices = 0;
  int64_t rows = 0;
  int64_t columns = 0;

  int64_t first_tile = 0;
  int64_t tiles = 0;
  int64_t row_tiles = 0;  ///< per matrix
  int64_t column_tiles = 0;
  int64_t matrices_per_tile = 0;  ///< 1 unless a tile has all the rows

  // Offsets into the scratch array.
  int64_t row_parts = 0;     ///< [matrices, rows, column_tiles], if a row spans tiles
  int64_t column_parts = 0;  ///< [matrices, row_tiles, columns], if a column spans tiles
  int64_t row_means = 0;     ///< [matrices], if the rows are not few
};

/// Sums of squares over a tile.
struct TileSums {
  double update;
  double weight;

  LOCKSTEP_HD friend TileSums operator+(TileSums a, TileSums b) {
    return {a.update + b.update, a.weight + b.weight};
  }
};

/// Five stages, each of which needs all of the one before:
/// 1. sums the squared gradient along the rows and columns of each tile;
/// 2. joins the tiles' sums into the moments, and takes the mean of each matrix's row moments;
/// 3. sums the squares of the update and of the weight;
/// 4. turns those into each parameter's step size and decay;
/// 5. writes weight, momentum and the 16-bit copy.
struct ApplyAdafactor {
  const Slot* slots = nullptr;
  const FactoredSlot* factored = nullptr;
  int64_t size = 0;
  int64_t tiles = 0;
  const Hyperparameters* groups = nullptr;
  Coefficients<double>* coefficients = nullptr;  ///< per slot
  double* scratch = nullptr;
  TileSums* tile_sums = nullptr;

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
