#pragma once

#include <lockstep/kernels/device.h>
#include <lockstep/kernels/math/element.h>

namespace lockstep::kernels {

/// y[0] = b[0] and y[i] = a[i] * y[i - 1] + b[i], along the middle of contiguous [outer, length, inner].
/// Without `a` that is a running sum. As a `ForEach` body, an item walks one chunk of one line. So a long
/// line takes two launches: one for each chunk's own effect, and after a scan of those, one that starts from
/// the chunks before.
struct Scan {
  DType dtype = DType::F32;  ///< f32, f64 or i64
  int64_t length = 0;
  int64_t inner = 0;
  int64_t chunk = 0;
  const void* a = nullptr;
  const void* b = nullptr;
  void* y = nullptr;
  // [outer, chunks, inner], in f64 or i64. Without `y` they get each chunk's product of a, and its last y
  // from a start of 0. With `y`, the optional second has each chunk's true last y.
  void* chunk_a = nullptr;
  void* chunk_b = nullptr;
  bool is_of_chunks = false;  ///< its a and b are another scan's `chunk_a` and `chunk_b`

  static int64_t chunk_for(int64_t length, Device device) {
    return device.is_cuda() && length > 64 ? 64 : length;
  }

  LOCKSTEP_KERNEL_CODE void operator()(int64_t item) const {
    dtype == DType::I64 ? walk<uint64_t>(item) : walk<double>(item);
  }

  /// Integers wrap around, and so are computed without a sign.
  template <class T>
  LOCKSTEP_KERNEL_CODE void walk(int64_t item) const {
    const int64_t chunks = ceil_div(length, chunk);
    const int64_t first = item / inner % chunks * chunk;
    const int64_t start = item / inner / chunks * length * inner + item % inner;
    bool has_carry = y != nullptr && first > 0;
    T value = has_carry ? static_cast<const T*>(chunk_b)[item - inner] : 0;
    T product = 1;
    for (int64_t i = first; i < first + chunk && i < length; ++i, has_carry = true) {
      const int64_t at = start + i * inner;
      const T factor = a != nullptr ? load<T>(a, dtype, at) : 1;
      // 0 times infinity would be NaN here, where the 0 is only a chunk's start or the infinity only its
      // product.
      const bool carries = has_carry && !(value == 0 && (y == nullptr || is_of_chunks) && !is_nan(factor));
      value = (carries ? factor * value : 0) + load<T>(b, dtype, at);
      product *= factor;
      if (y != nullptr) store(y, dtype, at, value);
    }
    if (y != nullptr) return;
    static_cast<T*>(chunk_b)[item] = value;
    if (chunk_a != nullptr) static_cast<T*>(chunk_a)[item] = product;
  }
};

}  // namespace lockstep::kernels
