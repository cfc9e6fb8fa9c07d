#pragma once

// Pooling over contiguous planes. Item i is element i of the array that is written.

#include <lockstep/kernels/calls/sliding_window.h>
#include <lockstep/kernels/math/element.h>

namespace lockstep::kernels {

/// Finds where in its plane each window has its maximum. A gather does the rest of max pooling.
struct MaxPoolIndices {
  const void* x = nullptr;
  DType dtype = DType::F32;
  int64_t* indices = nullptr;
  SlidingWindow rows = {};
  SlidingWindow columns = {};

  LOCKSTEP_KERNEL_CODE void operator()(int64_t i) const {
    dtype == DType::F64 ? find<double>(i) : find<float>(i);
  }

  template <class T>
  LOCKSTEP_KERNEL_CODE void find(int64_t i) const {
    const int64_t q = i % columns.output;
    const int64_t p = i / columns.output % rows.output;
    const int64_t plane = i / columns.output / rows.output * rows.input * columns.input;
    T best = 0;
    int64_t best_at = -1;
    for (int64_t r = 0; r < rows.size; ++r) {
      const int64_t h = rows.source(p, r);
      for (int64_t s = 0; h >= 0 && s < columns.size; ++s) {
        const int64_t w = columns.source(q, s);
        if (w < 0) continue;
        const T value = load<T>(x, dtype, plane + h * columns.input + w);
        if (best_at < 0 || value > best || is_nan(value)) {
          best = value;
          best_at = h * columns.input + w;
        }
      }
    }
    indices[i] = best_at;
  }
};

/// Average pooling, with padding counted as zeros, or with `transposed` its gradient.
struct AveragePool {
  const void* in = nullptr;
  void* out = nullptr;
  DType dtype = DType::F32;
  bool transposed = false;
  SlidingWindow rows = {};
  SlidingWindow columns = {};

  LOCKSTEP_KERNEL_CODE void operator()(int64_t i) const {
    dtype == DType::F64 ? average<double>(i) : average<float>(i);
  }

  template <class T>
  LOCKSTEP_KERNEL_CODE void average(int64_t i) const {
    const int64_t out_height = transposed ? rows.input : rows.output;
    const int64_t out_width = transposed ? columns.input : columns.output;
    const int64_t in_height = transposed ? rows.output : rows.input;
    const int64_t in_width = transposed ? columns.output : columns.input;
    const int64_t column = i % out_width;
    const int64_t row = i / out_width % out_height;
    const int64_t plane = i / out_width / out_height * in_height * in_width;
    const auto taps = static_cast<T>(rows.size * columns.size);
    T sum = 0;
    T sum_of_shares = 0;  // rounds more often, but cannot overflow
    for (int64_t r = 0; r < rows.size; ++r) {
      const int64_t h = transposed ? rows.reader(row, r) : rows.source(row, r);
      for (int64_t s = 0; h >= 0 && s < columns.size; ++s) {
        const int64_t w = transposed ? columns.reader(column, s) : columns.source(column, s);
        if (w < 0) continue;
        const T value = load<T>(in, dtype, plane + h * in_width + w);
        sum += value;
        sum_of_shares += value * (1 / taps);
      }
    }
    store(out, dtype, i, std::isfinite(sum) ? sum / taps : sum_of_shares);
  }
};

}  // namespace lockstep::kernels
