#include "emulator/gemm_problem.h"

#include <limits>
#include <utility>

namespace emulator {
namespace {

constexpr cublasStatus_t kInvalid = CUBLAS_STATUS_INVALID_VALUE;
constexpr cublasStatus_t kLtUnsupported = CUBLAS_STATUS_NOT_SUPPORTED;
constexpr int64_t kMaxInt = std::numeric_limits<int32_t>::max();
// Larger counts have been refused in practice; the true limit is not documented.
constexpr int64_t kMaxBatchCount = 65535;
constexpr size_t kBiasAlignment = 16;

template <class T>
T get(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute) {
  return read_attribute<T>(cublasLtMatrixLayoutGetAttribute, layout, attribute);
}

template <class T>
T get(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute) {
  return read_attribute<T>(cublasLtMatmulDescGetAttribute, operation, attribute);
}

Element element_of(int32_t type) {
  switch (type) {
    case CUDA_R_16F:
      return Element::kHalf;
    case CUDA_R_16BF:
      return Element::kBfloat16;
    case CUDA_R_32F:
      return Element::kFloat;
    case CUDA_R_64F:
      return Element::kDouble;
    default:
      refuse(kLtUnsupported, "data type ", type, " is not emulated");
  }
}

Matrix read_matrix(const char* name, cublasLtMatrixLayout_t layout, int32_t operation) {
  require(get<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_ORDER) == CUBLASLT_ORDER_COL, kLtUnsupported, name,
          " is not column-major");
  require(get<uint32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_MODE) == CUBLASLT_BATCH_MODE_STRIDED,
          kLtUnsupported, "only strided batches are emulated");
  const Matrix matrix{
      .name = name,
      .element = element_of(get<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_TYPE)),
      .rows = get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_ROWS),
      .columns = get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_COLS),
      .leading_dimension = get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_LD),
      .batch_count = get<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT),
      .batch_stride = get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET),
      .transposed = operation != CUBLAS_OP_N,
  };
  require(matrix.rows > 0 && matrix.columns > 0 && matrix.batch_count > 0, kInvalid, name,
          " is empty: ", matrix.batch_count, " matrices of ", matrix.rows, " by ", matrix.columns);
  require(matrix.leading_dimension >= matrix.rows, kInvalid, name, " has ", matrix.rows,
          " rows, but a leading dimension of ", matrix.leading_dimension);
  require(matrix.columns <= kMaxInt &&
              matrix.leading_dimension <= kMaxInt / static_cast<int64_t>(size_of(matrix.element)),
          kLtUnsupported, name, " has 2^31 or more columns, or bytes in its leading dimension");
  require(matrix.batch_count <= kMaxBatchCount, kLtUnsupported, name, " has a batch count of ",
          matrix.batch_count, ", which is above ", kMaxBatchCount);
  require(matrix.batch_stride >= 0, kLtUnsupported, name, " has a negative batch stride");
  return matrix;
}

void check_shapes(const GemmProblem& problem) {
  const auto a = problem.a.layout().sizes;
  const auto b = problem.b.layout().sizes;
  require(a[3] == problem.m && b[2] == problem.n && b[3] == problem.k, kInvalid, "op(A) is ", a[3], " by ",
          a[2], " and op(B) is ", b[3], " by ", b[2], ", but D is ", problem.m, " by ", problem.n);
  require(problem.c.rows == problem.m && problem.c.columns == problem.n, kInvalid, "C and D differ in shape");
  for (const Matrix& matrix : {problem.a, problem.b, problem.c}) {
    require(matrix.batch_count == problem.d.batch_count, kInvalid, matrix.name, " has a batch count of ",
            matrix.batch_count, ", but D has ", problem.d.batch_count);
  }
  require(!problem.d.layout().may_overlap(), kInvalid, "the matrices in D's batch overlap");
}

void check_types(const GemmProblem& problem, Element scale) {
  const Element input = problem.a.element;
  const Element output = problem.d.element;
  require(problem.b.element == input, kLtUnsupported, "A and B differ in type");
  require(problem.c.element == output, kLtUnsupported, "C and D differ in type");
  require(output == input || (size_of(input) == 2 && output == Element::kFloat), kLtUnsupported,
          "D must have the type of A and B, or be fp32 when they have 16 bits");
  const bool is_double = input == Element::kDouble;
  require(problem.compute_type == (is_double ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F) ||
              (problem.compute_type == CUBLAS_COMPUTE_32F_FAST_TF32 && input == Element::kFloat),
          kLtUnsupported,
          "the compute type must be 64F for fp64 and else 32F, or 32F_FAST_TF32 for fp32 inputs");
  require(scale == (is_double ? Element::kDouble : Element::kFloat), kLtUnsupported,
          "the scale type does not match the compute type");
}

void read_epilogue(cublasLtMatmulDesc_t operation, GemmProblem& problem) {
  const auto epilogue = get<uint32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE);
  if (epilogue == CUBLASLT_EPILOGUE_DEFAULT) return;
  require(epilogue == CUBLASLT_EPILOGUE_BIAS || epilogue == CUBLASLT_EPILOGUE_BGRADB, kLtUnsupported,
          "epilogue ", epilogue, " is not emulated");
  problem.bias = get<const void*>(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
  problem.bias_batch_stride = get<int64_t>(operation, CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE);
  require(problem.bias != nullptr, kInvalid, "the bias epilogue has no bias pointer");
  require(is_aligned(problem.bias, kBiasAlignment), kLtUnsupported, "the bias is not aligned to 16 bytes");
  const auto type = get<int32_t>(operation, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE);
  require(type == -1 || element_of(type) == problem.d.element, kLtUnsupported, "the bias must have D's type");
  if (epilogue == CUBLASLT_EPILOGUE_BIAS) return;
  require(!problem.a.transposed && problem.b.transposed && problem.d.batch_count == 1, kLtUnsupported,
          "the bias gradient is emulated only for one A as stored and one transposed B");
  problem.bias_gradient = std::exchange(problem.bias, nullptr);
}

}  // namespace

Layout Matrix::layout() const {
  if (transposed) return {element, {1, batch_count, rows, columns}, {0, batch_stride, 1, leading_dimension}};
  return {element, {1, batch_count, columns, rows}, {0, batch_stride, leading_dimension, 1}};
}

uint64_t GemmProblem::fingerprint() const {
  uint64_t hash = 0;
  const auto mix = [&](auto... values) {
    ((hash = (hash ^ static_cast<uint64_t>(values)) * 0x100000001B3 + 1), ...);
  };
  mix(compute_type, scalars_on_device, bias != nullptr, bias_gradient != nullptr);
  for (const Matrix& matrix : {a, b, c, d}) {
    mix(matrix.element, matrix.rows, matrix.columns, matrix.leading_dimension, matrix.transposed);
  }
  return hash;
}

GemmProblem read_gemm_problem(cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a,
                              cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d) {
  const auto pointer_mode = get<int32_t>(operation, CUBLASLT_MATMUL_DESC_POINTER_MODE);
  require(pointer_mode == CUBLASLT_POINTER_MODE_HOST || pointer_mode == CUBLASLT_POINTER_MODE_DEVICE,
          kLtUnsupported, "alpha and beta are emulated only as single numbers");
  require(get<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSC) == CUBLAS_OP_N, kLtUnsupported,
          "C cannot be transposed");
  GemmProblem problem{};
  problem.scalars_on_device = pointer_mode == CUBLASLT_POINTER_MODE_DEVICE;
  problem.a = read_matrix("A", a, get<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA));
  problem.b = read_matrix("B", b, get<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSB));
  problem.c = read_matrix("C", c, CUBLAS_OP_N);
  problem.d = read_matrix("D", d, CUBLAS_OP_N);
  problem.m = problem.d.rows;
  problem.n = problem.d.columns;
  problem.k = problem.a.transposed ? problem.a.rows : problem.a.columns;
  problem.compute_type = get<cublasComputeType_t>(operation, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE);
  check_shapes(problem);
  check_types(problem, element_of(get<int32_t>(operation, CUBLASLT_MATMUL_DESC_SCALE_TYPE)));
  read_epilogue(operation, problem);
  return problem;
}

}  // namespace emulator
