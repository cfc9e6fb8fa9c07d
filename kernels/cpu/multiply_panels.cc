// With AVX-512, Eigen spends a fifth of a large product on packing its two factors. The indexed product reads
// the left one where it lies, and its tile uses more of the registers.

#include <algorithm>
#include <vector>

#include <lockstep/kernels/cpu/indexed_product.h>
#include <lockstep/kernels/cpu/multiply_panels.h>
#include <lockstep/kernels/cpu/transpose.h>
#include <lockstep/kernels/cpu/vector.h>
#include <lockstep/kernels/math/element.h>

namespace lockstep::kernels::cpu {
namespace {

std::vector<int64_t> steps_of(int64_t count, int64_t stride) {
  std::vector<int64_t> offsets(count);
  for (int64_t i = 0; i < count; ++i) offsets[i] = i * stride;
  return offsets;
}

}  // namespace

bool try_multiply_panels(int64_t m, int64_t n, int64_t k, Factor<float> a, Factor<float> b, float* out,
                         int64_t out_row_stride) {
  constexpr int64_t kMostDepth = 1024;
  if (kVectorBytes < 64 || m < 128 || n < 2 * kWidestPanel || k < 128) return false;
  const int64_t step = ceil_div(k, ceil_div(k, kMostDepth));
  // An odd number of cache lines, so that a tile's rows do not evict each other.
  const int64_t pitch = round_up(step, 16) | 16;
  const Buffer turned(runtime(), a.transposed ? m * pitch * sizeof(float) : 0);
  const std::vector a_rows = steps_of(m, a.transposed ? pitch : a.row_stride);
  const std::vector b_rows = steps_of(step, b.transposed ? 1 : b.row_stride);
  const std::vector b_columns = steps_of(kWidestPanel, b.transposed ? b.row_stride : 1);
  const std::vector out_rows = steps_of(m, out_row_stride);
  const std::vector neighbours = steps_of(step, 1);
  Packed<float> panel;
  for (int64_t done = 0; done < k; done += step) {
    const int64_t depth = std::min(step, k - done);
    if (a.transposed)
      transpose(turned.data<float>(), pitch, a.data + done * a.row_stride, a.row_stride, depth, m);
    float* left = a.transposed ? turned.data<float>() : const_cast<float*>(a.data) + done;
    for (int64_t column = 0; column < n; column += kWidestPanel) {
      const int64_t width = std::min(kWidestPanel, n - column);
      const int64_t first = b.transposed ? column * b.row_stride + done : done * b.row_stride + column;
      panel.pack({const_cast<float*>(b.data) + first, std::span(b_rows).first(depth),
                  std::span(b_columns).first(width)});
      panel.multiply({left, a_rows, std::span(neighbours).first(depth)},
                     {out + column, out_rows, std::span(neighbours).first(width)}, true);
    }
  }
  return true;
}

}  // namespace lockstep::kernels::cpu
