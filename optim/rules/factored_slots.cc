#include <algorithm>

#include <lockstep/core/tensor/tensor_impl.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/optim/rules/factored_slots.h>

namespace lockstep::detail {

using kernels::ceil_div;

void FactoredSlots::clear() {
  slots_.clear();
  tiles_ = scratch_size_ = 0;
}

void FactoredSlots::add(const Shape& shape, const Tensor& row_moment) {
  kernels::FactoredSlot f{.row_moment = data(row_moment)};
  const bool factored = row_moment.defined();
  f.rows = factored ? shape[shape.size() - 2] : 1;
  f.columns = factored ? shape[shape.size() - 1] : shape.numel();
  f.matrices = shape.numel() / (f.rows * f.columns);

  f.row_tiles = ceil_div(f.rows, kernels::kTileRows);
  f.column_tiles = ceil_div(f.columns, kernels::kTileColumns);
  const int64_t area = f.rows * std::min(f.columns, kernels::kTileColumns);
  f.matrices_per_tile = f.row_tiles == 1 ? ceil_div(kernels::kChunk, area) : 1;
  f.tiles = ceil_div(f.matrices, f.matrices_per_tile) * f.row_tiles * f.column_tiles;
  f.first_tile = std::exchange(tiles_, tiles_ + f.tiles);

  const auto reserve = [&](bool needed, int64_t per_matrix) {
    return std::exchange(scratch_size_, scratch_size_ + (needed ? f.matrices * per_matrix : 0));
  };
  f.row_parts = reserve(factored && f.column_tiles > 1, f.rows * f.column_tiles);
  f.column_parts = reserve(f.row_tiles > 1, f.row_tiles * f.columns);
  f.row_means = reserve(f.rows > kernels::kFewRows, 1);
  slots_.push_back(f);
}

kernels::ApplyAdafactor FactoredSlots::upload(Device device, const kernels::Participant& participant) {
  scratch_.reserve(device, scratch_size_ * sizeof(double));
  tile_sums_.reserve(device, tiles_ * sizeof(kernels::TileSums));
  return {.slots = participant.table.slots,
          .factored = table_.assign(device, slots_),
          .size = std::ssize(slots_),
          .tiles = tiles_,
          .groups = participant.groups,
          .coefficients = participant.coefficients,
          .scratch = scratch_.data<double>(),
          .tile_sums = tile_sums_.data<kernels::TileSums>()};
}

}  // namespace lockstep::detail
