// Stands in for the cuBLASLt calls that need a GPU: handles, the heuristic and the product itself.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include <cublasLt.h>

#include "emulator/arena.h"
#include "emulator/counting.h"
#include "emulator/gemm_problem.h"
#include "emulator/memory.h"
#include "emulator/state.h"
#include "emulator/streams.h"

using namespace emulator;

namespace {

constexpr cublasStatus_t kInvalid = CUBLAS_STATUS_INVALID_VALUE;
constexpr cublasStatus_t kUnsupported = CUBLAS_STATUS_NOT_SUPPORTED;
constexpr uint64_t kWantedWorkspace = 4096;
constexpr uint32_t kDefaultAlignment = 256;
// Algorithm 66 splits k. Before this version it leaves out the last k % 64 terms.
constexpr int32_t kSplitAlgorithm = 66;
constexpr size_t kVersionWithSoundSplit = 130800;
constexpr int64_t kShortestSplitSum = 256;

struct Handle {
  int device;
};

using LtHandles = std::map<cublasLtHandle_t, std::unique_ptr<Handle>>;

// Kept inside the opaque cublasLtMatmulAlgo_t. It relies on all that the preference promised.
struct Algorithm {
  uint64_t fingerprint;
  uint64_t workspace;
  std::array<uint32_t, 4> alignments;
  bool splits = false;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

const Handle& require_handle(cublasLtHandle_t handle) {
  const auto found = immortal<LtHandles>().find(handle);
  require(found != immortal<LtHandles>().end(), CUBLAS_STATUS_NOT_INITIALIZED,
          "the handle is null or has been destroyed");
  return *found->second;
}

void require_current_handle(cublasLtHandle_t handle) {
  const int device = require_handle(handle).device;
  require(device == current_device, kInvalid, "the handle belongs to device ", device,
          ", but the current device is ", current_device);
}

// The header's, where the test has not chosen: the library's own function is replaced.
size_t cublaslt_version() {
  const size_t chosen = state().faults.cublaslt_version;
  return chosen != 0 ? chosen : CUBLAS_VERSION;
}

bool lacks_memory() { return has_fewer_free_bytes(current_device, state().faults.cublaslt_needs_bytes); }

Algorithm choose_algorithm(const GemmProblem& problem, cublasLtMatmulPreference_t preference) {
  const auto alignment = [&](cublasLtMatmulPreferenceAttributes_t attribute) {
    const auto bytes = read_attribute<uint32_t>(cublasLtMatmulPreferenceGetAttribute, preference, attribute);
    require(std::has_single_bit(bytes), kInvalid, "an alignment of ", bytes, " is not a power of two");
    return bytes;
  };
  const auto allowed = read_attribute<uint64_t>(cublasLtMatmulPreferenceGetAttribute, preference,
                                                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
  return {.fingerprint = problem.fingerprint(),
          .workspace = std::min(allowed, kWantedWorkspace),
          .alignments = {alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES),
                         alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES),
                         alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES),
                         alignment(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES)}};
}

// Without an algorithm, cuBLASLt asks its heuristic with the default preference.
Algorithm require_algorithm(const GemmProblem& problem, const cublasLtMatmulAlgo_t* opaque) {
  Algorithm algorithm{.fingerprint = problem.fingerprint(), .workspace = 0, .alignments = {}};
  algorithm.alignments.fill(kDefaultAlignment);
  if (opaque != nullptr) std::memcpy(static_cast<void*>(&algorithm), opaque, sizeof(algorithm));
  require(algorithm.fingerprint == problem.fingerprint(), kUnsupported,
          "the algorithm was not chosen for these types, sizes, leading dimensions, transposes and epilogue");
  return algorithm;
}

Operand require_matrix(const char* name, const void* data, const Matrix& matrix, uint32_t promised) {
  const size_t element = size_of(matrix.element);
  const size_t alignment = std::max<size_t>(promised, element);
  const auto keeps_alignment = [&](int64_t count, int64_t stride) {
    return count == 1 || stride * element % alignment == 0;
  };
  require(is_aligned(data, alignment) && keeps_alignment(matrix.columns, matrix.leading_dimension) &&
              keeps_alignment(matrix.batch_count, matrix.batch_stride),
          kUnsupported, "the preference promised an alignment of ", alignment, " bytes, but ", matrix.name,
          " is at ", data, " with a leading dimension of ", matrix.leading_dimension * element,
          " bytes and a batch stride of ", matrix.batch_stride * element);
  return {name, data, matrix.layout(), current_device, kInvalid};
}

Workspace require_workspace(void* data, size_t size, const Algorithm& algorithm) {
  require(size >= algorithm.workspace, kInvalid, "the algorithm needs ", algorithm.workspace,
          " bytes of workspace, but got ", size);
  if (size == 0) return {};
  require(is_aligned(data, kAllocationAlignment), kInvalid, "the workspace is not aligned to 256 bytes");
  return {&require_device_memory(data, size, current_device, kInvalid, "the workspace"), data,
          algorithm.workspace};
}

// Alpha or beta: a copy of the host's, or one that stays on the device.
struct Scalar {
  double on_host = 0;
  std::optional<Operand> on_device = {};

  Scalar(const void* scalar, const GemmProblem& problem) {
    const bool is_double = problem.compute_type == CUBLAS_COMPUTE_64F;
    if (problem.scalars_on_device) {
      on_device.emplace("the GEMM's alpha or beta", scalar,
                        Layout{is_double ? Element::kDouble : Element::kFloat}, current_device, kInvalid);
      return;
    }
    require(scalar != nullptr && !is_device_address(scalar), kInvalid, "alpha and beta must be on the host");
    on_host = is_double ? *static_cast<const double*>(scalar) : *static_cast<const float*>(scalar);
  }

  double read() const { return on_device ? on_device->read().front() : on_host; }
};

struct Gemm {
  GemmProblem problem;
  Scalar alpha;
  Scalar beta;
  Operand a;
  Operand b;
  Operand d;
  Workspace workspace;
  int64_t terms;  // of each sum, which a sound algorithm has k of
  uint32_t alignment;
  std::optional<Operand> c = {};
  std::optional<Operand> bias = {};
  std::optional<Operand> bias_gradient = {};

  void operator()() const {
    if (mode != Mode::kCompute) return count();
    workspace.clobber();
    std::vector<double> result = product();
    if (c && beta.read() != 0) add(beta.read(), c->read(), result);
    if (bias) add(1, bias->read(), result);
    d.write(result);
    if (bias_gradient) bias_gradient->write(sums_over_k());
  }

  std::vector<double> sums_over_k() const {
    const std::vector<double> right = b.read();
    std::vector<double> sums(problem.n);
    for (size_t i = 0; i < right.size(); ++i) sums[i / problem.k] += right[i];
    return sums;
  }

  void count() const {
    size_t bytes = a.bytes() + b.bytes() + d.bytes();
    for (const auto& optional : {c, bias, bias_gradient}) bytes += optional ? optional->bytes() : 0;
    note_work({.name = "cublasLtMatmul",
               .bytes = static_cast<int64_t>(bytes),
               .flops = 2 * problem.d.layout().count() * problem.k,
               .alignment = alignment});
  }

  std::vector<double> product() const {
    std::vector<double> left = a.read();
    std::vector<double> right = b.read();
    if (problem.compute_type == CUBLAS_COMPUTE_32F_FAST_TF32) {
      std::ranges::transform(left, left.begin(), round_to_tf32);
      std::ranges::transform(right, right.begin(), round_to_tf32);
    }
    const int64_t m = problem.m;
    const int64_t k = problem.k;
    std::vector<double> result(problem.d.layout().count());
    for (int64_t column = 0; column < problem.d.batch_count * problem.n; ++column) {
      const double* matrix = &left[column / problem.n * k * m];
      double* sums = &result[column * m];
      for (int64_t inner = 0; inner < terms; ++inner) {
        const double factor = right[column * k + inner];
        for (int64_t row = 0; row < m; ++row) sums[row] += matrix[inner * m + row] * factor;
      }
    }
    for (const double factor = alpha.read(); double& value : result) value *= factor;
    return result;
  }

  static void add(double scale, const std::vector<double>& terms, std::vector<double>& sums) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += scale * terms[i];
  }
};

}  // namespace

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return api_call<cublasStatus_t>(__func__, [&] {
    if (state().faults.no_driver) return CUBLAS_STATUS_NOT_INITIALIZED;
    if (lacks_memory()) return CUBLAS_STATUS_ALLOC_FAILED;
    auto created = std::make_unique<Handle>(Handle{current_device});
    *handle = reinterpret_cast<cublasLtHandle_t>(created.get());
    immortal<LtHandles>().emplace(*handle, std::move(created));
    return CUBLAS_STATUS_SUCCESS;
  });
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return api_call<cublasStatus_t>(__func__, [&] {
    require_handle(handle);
    immortal<LtHandles>().erase(handle);
    return CUBLAS_STATUS_SUCCESS;
  });
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int requested,
                                              cublasLtMatmulHeuristicResult_t results[], int* returned) {
  return api_call<cublasStatus_t>(__func__, [&] {
    require_current_handle(handle);
    require(requested > 0 && results != nullptr && returned != nullptr, kInvalid, "no room for a result");
    const GemmProblem problem = read_gemm_problem(operation, a, b, c, d);
    Algorithm algorithm = choose_algorithm(problem, preference);

    *returned = 0;
    cublasLtMatmulHeuristicResult_t nothing{};
    nothing.state = kUnsupported;
    std::fill_n(results, requested, nothing);
    if (lacks_memory()) return CUBLAS_STATUS_ALLOC_FAILED;
    // The real heuristic says "none" in two ways, so the faults use both.
    const Faults& faults = state().faults;
    if (faults.no_gemm_epilogue && (problem.bias != nullptr || problem.bias_gradient != nullptr))
      return kUnsupported;
    if (faults.no_vector_gemm && std::min(problem.m, problem.n) == 1)
      return problem.bias != nullptr ? kInvalid : kUnsupported;
    if (faults.no_gemm_algorithm ||
        (faults.no_unaligned_gemm && std::ranges::min(algorithm.alignments) < 16)) {
      return CUBLAS_STATUS_SUCCESS;
    }
    const auto offer = [&](bool splits) {
      if (*returned == requested) return;
      algorithm.splits = splits;
      cublasLtMatmulHeuristicResult_t& result = results[(*returned)++];
      std::memcpy(&result.algo, &algorithm, sizeof(algorithm));
      result.workspaceSize = algorithm.workspace;
      result.state = CUBLAS_STATUS_SUCCESS;
      result.wavesCount = 1;
    };
    const bool may_split = problem.k >= kShortestSplitSum &&
                           read_attribute<uint32_t>(cublasLtMatmulPreferenceGetAttribute, preference,
                                                    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) != 0;
    if (may_split) offer(true);
    if (!may_split || !faults.only_split_gemm) offer(false);
    return CUBLAS_STATUS_SUCCESS;
  });
}

size_t cublasLtGetVersion() {
  const std::lock_guard lock(state().mutex);
  return cublaslt_version();
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algo,
                                                    cublasLtMatmulAlgoConfigAttributes_t attr, void* buf,
                                                    size_t size, size_t* written) {
  return api_call<cublasStatus_t>(__func__, [&] {
    require(attr == CUBLASLT_ALGO_CONFIG_ID || attr == CUBLASLT_ALGO_CONFIG_SPLITK_NUM, kInvalid,
            "attribute ", attr, " is not emulated");
    require(size == sizeof(int32_t), kInvalid, "the attribute has 4 bytes, not ", size);
    Algorithm algorithm{};
    std::memcpy(static_cast<void*>(&algorithm), algo, sizeof(algorithm));
    // The sound algorithm has the same number. Only the count of splits tells the two apart.
    *static_cast<int32_t*>(buf) = attr == CUBLASLT_ALGO_CONFIG_ID ? kSplitAlgorithm
                                  : algorithm.splits              ? 4
                                                                  : 1;
    if (written != nullptr) *written = size;
    return CUBLAS_STATUS_SUCCESS;
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algo, void* workspace, size_t workspace_size,
                              cudaStream_t stream_handle) {
  return api_call<cublasStatus_t>(__func__, [&] {
    require_current_handle(handle);
    Stream& stream = require_current_stream(stream_handle, kInvalid);
    const GemmProblem problem = read_gemm_problem(operation, a_layout, b_layout, c_layout, d_layout);
    const Algorithm algorithm = require_algorithm(problem, algo);
    require(c != d || c_layout == d_layout, kInvalid,
            "C and D are the same memory, but not the same layout object");
    require(d != a && d != b, kInvalid, "D is the same memory as A or B");

    const bool drops_terms = algorithm.splits && cublaslt_version() < kVersionWithSoundSplit;
    Gemm gemm{.problem = problem,
              .alpha = {alpha, problem},
              .beta = {beta, problem},
              .a = require_matrix("the GEMM's A", a, problem.a, algorithm.alignments[0]),
              .b = require_matrix("the GEMM's B", b, problem.b, algorithm.alignments[1]),
              .d = require_matrix("the GEMM's D", d, problem.d, algorithm.alignments[3]),
              .workspace = require_workspace(workspace, workspace_size, algorithm),
              .terms = drops_terms ? problem.k / 64 * 64 : problem.k,
              .alignment = std::ranges::min(algorithm.alignments)};
    const bool may_add = gemm.beta.on_device || gemm.beta.on_host != 0;
    if (may_add || c != nullptr) {
      const Operand addend = require_matrix("the GEMM's C", c, problem.c, algorithm.alignments[2]);
      if (may_add) gemm.c = addend;
    }
    if (problem.bias != nullptr) {
      const Layout layout{problem.d.element, problem.d.layout().sizes, {0, problem.bias_batch_stride, 0, 1}};
      gemm.bias.emplace("the GEMM's bias", problem.bias, layout, current_device, kInvalid);
    }
    if (problem.bias_gradient != nullptr) {
      require(gemm.alpha.on_host == 1, kUnsupported,
              "whether alpha scales the bias gradient is not documented");
      const Layout layout{problem.d.element, {1, 1, 1, problem.n}, {0, 0, 0, 1}};
      gemm.bias_gradient.emplace("the GEMM's bias gradient", problem.bias_gradient, layout, current_device,
                                 kInvalid);
    }
    if (lacks_memory()) return CUBLAS_STATUS_ALLOC_FAILED;
    if (state().faults.declined_gemms > 0) {
      --state().faults.declined_gemms;
      return kUnsupported;
    }
    ++state().counters.gemms;
    if (algorithm.splits) ++state().counters.split_gemms;
    enqueue(stream, gemm);
    return CUBLAS_STATUS_SUCCESS;
  });
}
