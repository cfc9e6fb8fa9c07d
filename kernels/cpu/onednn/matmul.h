#pragma once

// Matrix products by oneDNN, and the rule for which ones it gets. Eigen computes all the others.

#include <lockstep/kernels/calls/gemm.h>

namespace lockstep::kernels::cpu::onednn {

/// out[m, n] += alpha * a[m, k] * b[k, n], summed in f32 on the calling thread. `a` and `b` are single
/// matrices of `dtype`, which is f32 or bf16. Scratch space can be as large as `out`, so pass a tile of a
/// large result.
struct Product {
  DType dtype = DType::F32;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  float alpha = 1;
  Matrix a = {};
  Matrix b = {};
  void* out = nullptr;  ///< f32
  int64_t out_row_stride = 0;
};

/// The product that adds `m` by `n` results of `call`, from (`batch`, `row`, `column`) on, to `sums`. The
/// bias and the rounding to 16 bits stay with the caller.
Product tile_of(const Gemm& call, int64_t batch, int64_t row, int64_t column, int64_t m, int64_t n,
                void* sums, int64_t sums_row_stride);

/// What decides, beside the product, whether oneDNN is faster than Eigen.
struct Machine {
  bool has_avx512 = false;
  bool has_bf16 = false;  ///< AVX512_BF16, which every processor with AMX has too
  bool is_intel = false;
  bool eigen_has_avx512 = false;

  static Machine current();
};

/// Whether to expect oneDNN to be faster. Nothing is timed and no address counts, so every run chooses alike.
bool wins(const Product& product, const Machine& machine);

/// Computes `product` if oneDNN is there and should have it. Otherwise returns false, with `out` untouched.
bool try_multiply_add(const Product& product);

}  // namespace lockstep::kernels::cpu::onednn
