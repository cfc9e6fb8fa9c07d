#pragma once

// Matrix products on matrices that exist only as offsets into an array, such as an image's patches.
// Eigen's GEMM would need those copied out, and would then copy them again to pack them.

#include <cstdint>
#include <span>

#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels::cpu {

/// Element (i, j) is `data[rows[i] + columns[j]]`.
template <class T>
struct Indexed {
  T* data;
  std::span<const int64_t> rows;
  std::span<const int64_t> columns;

  Indexed transposed() const { return {data, columns, rows}; }
};

/// A multiple of a panel's width, for every processor.
constexpr int64_t kWidestPanel = 64;

/// A right-hand factor, laid out in panels as wide as a register tile.
template <class T>
class Packed {
 public:
  /// Replaces the contents, and reuses the memory.
  void pack(const Indexed<T>& matrix, bool in_parallel = false);

  /// out = a * this, or with `add` out += a * this, on the calling thread. Elements of `out` may
  /// coincide only with `add`. With fewer columns in `a`, only the first rows take part, and with fewer in
  /// `out`, a multiple of `kWidestPanel`, only the first columns.
  void multiply(const Indexed<T>& a, const Indexed<T>& out, bool add) const;

 private:
  Buffer panels_;
  int64_t rows_ = 0;
};

}  // namespace lockstep::kernels::cpu
