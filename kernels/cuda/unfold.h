#pragma once

// The two `ForEach` bodies that turn a convolution into a matrix product. The matrix of patches is
// [in_channels * taps, batch * out_pixels], in the compute type of x.

#include <lockstep/kernels/calls/convolution.h>
#include <lockstep/kernels/math/element.h>

namespace lockstep::kernels::cuda {

/// im2col. Item i is element i of the patches.
struct Unfold {
  ConvGeometry geometry = {};
  DType dtype = DType::F32;
  const void* x = nullptr;
  void* patches = nullptr;

  LOCKSTEP_KERNEL_CODE void operator()(int64_t i) const {
    dtype == DType::F64 ? fetch<double>(i) : fetch<float>(i);
  }

  template <class T>
  LOCKSTEP_KERNEL_CODE void fetch(int64_t i) const {
    const SlidingWindow& rows = geometry.rows;
    const SlidingWindow& columns = geometry.columns;
    const int64_t pixel = i % geometry.out_pixels();
    const int64_t sample = i / geometry.out_pixels() % geometry.batch;
    const int64_t line = i / geometry.out_pixels() / geometry.batch;
    const int64_t tap = line % geometry.taps();
    const int64_t h = rows.source(pixel / columns.output, tap / columns.size);
    const int64_t w = columns.source(pixel % columns.output, tap % columns.size);
    static_cast<T*>(patches)[i] =
        h < 0 || w < 0
            ? 0
            : load<T>(x, dtype, geometry.x_offset(sample, line / geometry.taps(), h * columns.input + w));
  }
};

/// Its transpose. Item i is element i of x, and collects what overlaps there, so it needs no atomics.
struct Fold {
  ConvGeometry geometry = {};
  DType dtype = DType::F32;
  void* x = nullptr;
  const void* patches = nullptr;

  LOCKSTEP_KERNEL_CODE void operator()(int64_t i) const {
    dtype == DType::F64 ? collect<double>(i) : collect<float>(i);
  }

  template <class T>
  LOCKSTEP_KERNEL_CODE void collect(int64_t i) const {
    const SlidingWindow& rows = geometry.rows;
    const SlidingWindow& columns = geometry.columns;
    const int64_t pixel = i % geometry.in_pixels();
    const int64_t channel = i / geometry.in_pixels() % geometry.in_channels;
    const int64_t sample = i / geometry.in_pixels() / geometry.in_channels;
    T sum = 0;
    for (int64_t r = 0; r < rows.size; ++r) {
      const int64_t p = rows.reader(pixel / columns.input, r);
      for (int64_t s = 0; p >= 0 && s < columns.size; ++s) {
        const int64_t q = columns.reader(pixel % columns.input, s);
        if (q < 0) continue;
        const int64_t line = (channel * rows.size + r) * columns.size + s;
        sum += static_cast<const T*>(
            patches)[((line * geometry.batch + sample) * rows.output + p) * columns.output + q];
      }
    }
    store(x, dtype, geometry.x_offset(sample, channel, pixel), sum);
  }
};

}  // namespace lockstep::kernels::cuda
