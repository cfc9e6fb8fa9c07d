#pragma once

// CPU kernels compute on contiguous arrays of float, double or int64_t. These bring any other layout
// or dtype to that form and back, so that no kernel is compiled once per dtype.

#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/runtime.h>

namespace lockstep::kernels::cpu {

/// A strided rectangle of elements.
struct Tile {
  int64_t rows = 1;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  int64_t size() const { return rows * columns; }
  bool is_dense() const { return column_stride == 1 && (rows == 1 || row_stride == columns); }
};

template <class T>
void load_tile(T* dense, const void* data, DType dtype, const Tile& tile);
template <class T>
void store_tile(void* data, DType dtype, const Tile& tile, const T* dense);

/// The tile as a dense array: in place if it is one already, else in `scratch`.
template <class T>
const T* view_tile(T* scratch, const void* data, DType dtype, const Tile& tile) {
  if (dtype == kComputeDType<T> && tile.is_dense()) return static_cast<const T*>(data);
  load_tile(scratch, data, dtype, tile);
  return scratch;
}

/// A whole contiguous array as T. It is a converted copy only if it has to be.
template <class T>
class Widened {
 public:
  /// For reading.
  static Widened input(const void* data, DType dtype, int64_t count);
  /// For writing, followed by `commit()`.
  Widened(void* data, DType dtype, int64_t count);

  T* data() const { return static_cast<T*>(copy_.data() != nullptr ? copy_.data() : original_); }
  void commit() const;

 private:
  void* original_;
  DType dtype_;
  int64_t count_;
  Buffer copy_;
};

/// Calls `body(T{})` with the compute type of a floating-point dtype.
template <class Body>
void visit_real(DType dtype, const Body& body) {
  return dtype == DType::F64 ? body(double{}) : body(float{});
}

}  // namespace lockstep::kernels::cpu
