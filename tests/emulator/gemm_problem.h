// Reads cuBLASLt's real descriptors, which accept nearly anything, and applies the documented rules.
#pragma once

#include <cstdint>

#include <cublasLt.h>

#include "emulator/operand.h"

namespace emulator {

/// A batch of column-major matrices, as stored.
struct Matrix {
  const char* name;
  Element element;
  int64_t rows;
  int64_t columns;
  int64_t leading_dimension;
  int64_t batch_count;
  int64_t batch_stride;
  bool transposed;

  /// Indexed by batch, then column and row of the matrix after its transpose.
  Layout layout() const;
};

/// D = alpha * op(A) * op(B) + beta * C + bias, where D is m by n.
struct GemmProblem {
  Matrix a;
  Matrix b;
  Matrix c;
  Matrix d;
  int64_t m;
  int64_t n;
  int64_t k;
  cublasComputeType_t compute_type;
  bool scalars_on_device;  ///< Alpha and beta are read when the product runs.
  const void* bias;        ///< Null without the bias epilogue.
  int64_t bias_batch_stride;
  const void* bias_gradient;  ///< Null without the epilogue that sums op(B) over k into it.

  /// A hash of what an algorithm is chosen for.
  uint64_t fingerprint() const;
};

/// Throws a `Refusal<cublasStatus_t>` for a problem that breaks a rule.
GemmProblem read_gemm_problem(cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a,
                              cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d);

/// Calls one of cuBLASLt's getters, which checks that T has the attribute's width.
template <class T, class Getter, class Descriptor, class Attribute>
T read_attribute(Getter get, Descriptor descriptor, Attribute attribute) {
  T value{};
  size_t written = 0;
  require(descriptor != nullptr, CUBLAS_STATUS_INVALID_VALUE, "a descriptor is null");
  const cublasStatus_t status = get(descriptor, attribute, static_cast<void*>(&value), sizeof(T), &written);
  require(status == CUBLAS_STATUS_SUCCESS, status, "cannot read attribute ", attribute);
  return value;
}

}  // namespace emulator
