#pragma once

#include <optional>
#include <string>
#include <vector>

#include "arrays.h"

namespace kernel_bench {

/// One kernel on one problem.
struct Case {
  std::string name;
  /// The FLOPs of one launch, or else the bytes that it cannot avoid reading and writing.
  int64_t work = 0;
  /// Makes a fresh set of operands, and returns the launch on them.
  std::function<Launch(Arrays&)> prepare;
  /// Set where `work` is FLOPs, to the dtype of the GEMM that is the ceiling. Otherwise that is a copy.
  std::optional<DType> gemm_dtype = {};
};

using Cases = std::vector<Case>;

/// How large the problems are. The defaults only exercise the code.
struct Sizes {
  int64_t rows = 8;  ///< of the matrix that most memory-bound kernels work on
  int64_t columns = 64;
  int64_t batch = 2;  ///< of the images
  int64_t channels = 8;
  int64_t image_side = 4;
  int64_t gemm_side = 64;  ///< of the ceiling, of which the other products are fractions

  int64_t numel() const { return rows * columns; }
};

/// Adam, the gradient norm, clipping and unscale-and-accumulate.
Cases update_cases(const Sizes& sizes);
/// Casts, elementwise ops, reductions, sorts, softmax, transformer kernels, norms, GEMM and the images' ops.
Cases op_cases(const Sizes& sizes, lockstep::Device device);
/// A plain copy, or with a dtype a large square GEMM.
Case ceiling_case(const Sizes& sizes, std::optional<DType> gemm_dtype);

}  // namespace kernel_bench
