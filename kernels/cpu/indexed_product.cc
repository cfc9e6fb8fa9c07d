#include <algorithm>

#include <lockstep/kernels/cpu/indexed_product.h>
#include <lockstep/kernels/cpu/parallel.h>
#include <lockstep/kernels/cpu/transpose.h>
#include <lockstep/kernels/cpu/vector.h>
#include <lockstep/kernels/math/element.h>

namespace lockstep::kernels::cpu {
namespace {

// A tile of sums, one row of the panel and one broadcast value fill the vector registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kVectorBytes == 64 ? 4 : 2;
constexpr int64_t kDepth = 1024;                // this many rows of a panel stay in the L2 cache
constexpr int64_t kBlockRows = 16 * kTileRows;  // and this many of the result in L1

template <class T>
constexpr int64_t kPanelWidth = kTileVectors * kLanes<T>;

using Offsets = std::span<const int64_t>;

/// Each of `outs` gets, or with `add` gains, the row of `a` that begins at its one of `starts` times `panel`.
template <int Vectors, class T>
[[gnu::noinline]] void multiply_tile(const T* const* starts, Offsets offsets, const T* panel, T* const* outs,
                                     bool add) {
  using Vector = Simd<T>::Vector;
  Vector tile[kTileRows][Vectors] = {};
  for (const int64_t offset : offsets) {
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v)
        tile[i][v] += starts[i][offset] * Simd<T>::load(panel + v * kLanes<T>);
    }
    panel += Vectors * kLanes<T>;
  }
#pragma GCC unroll 8
  for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      T* out = outs[i] + v * kLanes<T>;
      Simd<T>::store(out, add ? Simd<T>::load(out) + tile[i][v] : tile[i][v]);
    }
  }
}

/// The distance between evenly spaced offsets, or else 0.
int64_t spacing(Offsets offsets) {
  const int64_t step = offsets.size() > 1 ? offsets[1] - offsets[0] : 1;
  const auto differs = [step](int64_t a, int64_t b) { return b - a != step; };
  return std::ranges::adjacent_find(offsets, differs) == offsets.end() ? step : 0;
}

/// Calls `visit(first, count)` on each run of offsets that count up by one.
template <class Visit>
void for_each_run(Offsets offsets, const Visit& visit) {
  for (int64_t first = 0, end = 1; first < std::ssize(offsets); first = end++) {
    while (end < std::ssize(offsets) && offsets[end] == offsets[end - 1] + 1) ++end;
    visit(first, end - first);
  }
}

/// Copies `matrix` into dense rows that are `stride` apart.
template <class T>
void gather(const Indexed<T>& matrix, T* dense, int64_t stride) {
  const int64_t columns = std::ssize(matrix.columns);
  const int64_t step = spacing(matrix.columns);
  if (step == 1) {
    for (int64_t i = 0; i < std::ssize(matrix.rows); ++i)
      std::copy_n(matrix.data + matrix.rows[i] + matrix.columns[0], columns, dense + i * stride);
    return;
  }
  if (step != 0) {
    return for_each_run(matrix.rows, [&](int64_t first, int64_t count) {
      transpose(dense + first * stride, stride, matrix.data + matrix.rows[first] + matrix.columns[0], step,
                columns, count);
    });
  }
  for (const int64_t row : matrix.rows) {
    for (int64_t j = 0; j < columns; ++j) dense[j] = matrix.data[row + matrix.columns[j]];
    dense += stride;
  }
}

/// The other way.
template <class T>
void scatter(const T* dense, int64_t stride, const Indexed<T>& matrix, bool add) {
  const int64_t columns = std::ssize(matrix.columns);
  const int64_t step = spacing(matrix.columns);
  if (step == 1) {
    for (const int64_t row : matrix.rows) {
      T* out = matrix.data + row + matrix.columns[0];
      for (int64_t j = 0; j < columns; ++j) out[j] = add ? out[j] + dense[j] : dense[j];
      dense += stride;
    }
    return;
  }
  if (step != 0 && !add) {
    return for_each_run(matrix.rows, [&](int64_t first, int64_t count) {
      transpose(matrix.data + matrix.rows[first] + matrix.columns[0], step, dense + first * stride, stride,
                count, columns);
    });
  }
  for (const int64_t row : matrix.rows) {
    for (int64_t j = 0; j < columns; ++j) {
      T& out = matrix.data[row + matrix.columns[j]];
      out = add ? out + dense[j] : dense[j];
    }
    dense += stride;
  }
}

template <int Vectors, class T>
void multiply_panel(const Indexed<T>& a, const T* panel, const Indexed<T>& out, bool add) {
  constexpr int64_t kWidth = Vectors * kLanes<T>;
  if constexpr (Vectors > 1) {
    if (std::ssize(out.columns) <= kWidth - kLanes<T>) return multiply_panel<Vectors - 1>(a, panel, out, add);
  }
  // Sums go straight from the registers to rows of whole vectors, and to any others through a block.
  const bool direct = std::ssize(out.columns) == kWidth && spacing(out.columns) == 1;
  alignas(kVectorBytes) T block[kBlockRows * kWidth];
  alignas(kVectorBytes) T discarded[kWidth] = {};
  const int64_t depth = std::ssize(a.columns);
  for (int64_t top = 0; top < std::ssize(a.rows); top += kBlockRows) {
    const int64_t rows = std::min(kBlockRows, std::ssize(a.rows) - top);
    for (int64_t k = 0; k < depth; k += kDepth) {
      for (int64_t first = 0; first < rows; first += kTileRows) {
        const T* starts[kTileRows];
        T* outs[kTileRows];
        for (int64_t i = 0, row = first; i < kTileRows; ++i, ++row) {
          starts[i] = a.data + a.rows[top + std::min(row, rows - 1)];
          outs[i] = row >= rows ? discarded
                    : direct    ? out.data + out.rows[top + row] + out.columns[0]
                                : block + row * kWidth;
        }
        multiply_tile<Vectors>(starts, a.columns.subspan(k, std::min(kDepth, depth - k)), panel + k * kWidth,
                               outs, k > 0 || (direct && add));
      }
    }
    if (!direct) scatter<T>(block, kWidth, {out.data, out.rows.subspan(top, rows), out.columns}, add);
  }
}

}  // namespace

template <class T>
void Packed<T>::pack(const Indexed<T>& matrix, bool in_parallel) {
  const int64_t rows = rows_ = std::ssize(matrix.rows);
  const int64_t columns = std::ssize(matrix.columns);
  panels_.reserve(Device::cpu(), rows * round_up(columns, kLanes<T>) * sizeof(T));
  const auto pack_panels = [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kPanelWidth<T>; first < end * kPanelWidth<T>; first += kPanelWidth<T>) {
      const int64_t count = std::min(kPanelWidth<T>, columns - first);
      const int64_t width = round_up(count, kLanes<T>);
      T* panel = panels_.data<T>() + first * rows;
      if (count < width) std::fill_n(panel, rows * width, T{0});
      gather<T>({matrix.data, matrix.rows, matrix.columns.subspan(first, count)}, panel, width);
    }
  };
  const int64_t panels = ceil_div(columns, kPanelWidth<T>);
  in_parallel ? parallel_for(panels, rows * kPanelWidth<T>, pack_panels) : pack_panels(0, panels);
}

template <class T>
void Packed<T>::multiply(const Indexed<T>& a, const Indexed<T>& out, bool add) const {
  const int64_t columns = std::ssize(out.columns);
  for (int64_t first = 0; first < columns; first += kPanelWidth<T>) {
    const Indexed<T> strip{out.data, out.rows,
                           out.columns.subspan(first, std::min(kPanelWidth<T>, columns - first))};
    multiply_panel<kTileVectors>(a, panels_.data<T>() + first * rows_, strip, add);
  }
}

template class Packed<float>;
template class Packed<double>;

}  // namespace lockstep::kernels::cpu
