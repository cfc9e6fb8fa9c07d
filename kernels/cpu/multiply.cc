// The only file that includes Eigen, which is slow to compile.

#include <lockstep/kernels/cpu/multiply.h>
#include <lockstep/kernels/cpu/multiply_panels.h>
#include <lockstep/kernels/cpu/onednn/matmul.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/runtime.h>

// Callers split the work themselves: they know which dimension is long.
#define EIGEN_DONT_PARALLELIZE
// GCC 12 takes the deliberately undefined registers in its own AVX-512 intrinsics for mistakes.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <Eigen/Core>

namespace lockstep::kernels::cpu {
namespace {

/// Block sizes and packing space for Eigen's GEMM. Its own choice trusts the reported size of the last-level
/// cache, which a virtual machine shares with others, and it takes fresh pages from malloc on every call.
template <class T>
class Blocking : public Eigen::internal::level3_blocking<T, T> {
 public:
  /// Eigen computes the transposed product, so its left factor is our right one.
  Blocking(int64_t m, int64_t n, int64_t k) {
    this->m_kc = even_part(k, kDepthBytes / sizeof(T), 8);
    this->m_mc = even_part(n, kColumns, 48);
    this->m_nc = even_part(m, kRows, 8);
    const int64_t first = round_up(this->m_kc * this->m_mc, 16);
    space_ = Buffer(runtime(), (first + this->m_kc * this->m_nc) * sizeof(T));
    this->m_blockA = space_.data<T>();
    this->m_blockB = space_.data<T>() + first;
  }

 private:
  static constexpr int64_t kDepthBytes = 2048;
  static constexpr int64_t kColumns = 240;
  static constexpr int64_t kRows = 512;

  static int64_t even_part(int64_t size, int64_t most, int64_t multiple) {
    return std::min(size, round_up(ceil_div(size, ceil_div(size, most)), multiple));
  }

  Buffer space_;
};

template <class Body>
void with_order(bool transposed, const Body& body) {
  transposed ? body(std::integral_constant<int, Eigen::ColMajor>())
             : body(std::integral_constant<int, Eigen::RowMajor>());
}

/// out[i * out_stride] += alpha * (matrix * vector)[i], for which packing would not pay.
template <class T>
void multiply_vector(int64_t rows, int64_t k, T alpha, Factor<T> matrix, const T* vector,
                     int64_t vector_stride, T* out, int64_t out_stride) {
  using Vector = Eigen::Matrix<T, Eigen::Dynamic, 1>;
  using Step = Eigen::InnerStride<>;
  with_order(matrix.transposed, [&](auto order) {
    using Dense = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, order>;
    const Eigen::Map<const Dense, 0, Eigen::OuterStride<>> left(matrix.data, rows, k,
                                                                Eigen::OuterStride<>(matrix.row_stride));
    Eigen::Map<Vector, 0, Step>(out, rows, Step(out_stride)).noalias() +=
        alpha * left * Eigen::Map<const Vector, 0, Step>(vector, k, Step(vector_stride));
  });
}

}  // namespace

template <class T>
void multiply_add(int64_t m, int64_t n, int64_t k, T alpha, Factor<T> a, Factor<T> b, T* out,
                  int64_t out_row_stride) {
  if constexpr (std::is_same_v<T, float>) {
    if (onednn::try_multiply_add({.m = m,
                                  .n = n,
                                  .k = k,
                                  .alpha = alpha,
                                  .a = {a.data, a.row_stride, a.transposed},
                                  .b = {b.data, b.row_stride, b.transposed},
                                  .out = out,
                                  .out_row_stride = out_row_stride}))
      return;
    if (alpha == 1 && try_multiply_panels(m, n, k, a, b, out, out_row_stride)) return;
  }
  if (n == 1)
    return multiply_vector(m, k, alpha, a, b.data, b.transposed ? 1 : b.row_stride, out, out_row_stride);
  if (m == 1) {
    return multiply_vector(n, k, alpha, Factor<T>{b.data, b.row_stride, !b.transposed}, a.data,
                           a.transposed ? a.row_stride : 1, out, 1);
  }
  Blocking<T> blocking(m, n, k);
  with_order(a.transposed, [&](auto left) {
    with_order(b.transposed, [&](auto right) {
      Eigen::internal::general_matrix_matrix_product<Eigen::Index, T, left, false, T, right, false,
                                                     Eigen::RowMajor, 1>::run(m, n, k, a.data, a.row_stride,
                                                                              b.data, b.row_stride, out, 1,
                                                                              out_row_stride, alpha,
                                                                              blocking);
    });
  });
}

template void multiply_add(int64_t, int64_t, int64_t, float, Factor<float>, Factor<float>, float*, int64_t);
template void multiply_add(int64_t, int64_t, int64_t, double, Factor<double>, Factor<double>, double*,
                           int64_t);

}  // namespace lockstep::kernels::cpu
