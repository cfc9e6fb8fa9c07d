// What a test can ask of the CUDA emulator. Kernels see it through shim.h instead.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace emulator {

/// Totals since the process started, over all devices and threads. Work counts when it is enqueued.
struct Counters {
  int64_t launches = 0;  ///< Kernels only.
  int64_t gemms = 0;
  int64_t convolutions = 0;
  int64_t tensor_core_convolutions = 0;
  int64_t last_convolution_engine = -1;
  int64_t attentions = 0;        ///< Runs of cuDNN's attention, forward or backward.
  int64_t attention_graphs = 0;  ///< Those that were compiled for them.
  int64_t split_gemms = 0;       ///< Products that split k.
  int64_t events_created = 0;
  int64_t events_destroyed = 0;
  int64_t device_mallocs = 0;
  int64_t pinned_mallocs = 0;
  int64_t copies = 0;
  int64_t stream_waits = 0;  ///< Calls of cudaStreamWaitEvent.
  /// What a graph holds is counted once, when it is captured.
  int64_t graph_launches = 0;
  int64_t collectives = 0;
  int64_t communicators_with_nvls = 0;  ///< Started without NCCL_NVLS_ENABLE=0 in the environment.
  int64_t communicators_destroyed = 0;
  int64_t communicators_aborted = 0;
  /// Calls that may block until stream work ends: the three cuda*Synchronize, and pageable copies.
  int64_t host_waits = 0;
  int64_t enqueued = 0;        ///< Serial number of the newest stream operation.
  int64_t newest_awaited = 0;  ///< The largest serial number that any host wait has waited for.
};

Counters counters();

struct TracedCollective {
  std::string call;  ///< Such as "ncclAllReduce(4 x float32, sum)".
  Counters before;   ///< What had been enqueued when it was.
};

/// The last thousand collectives that this process enqueued, oldest first.
std::vector<TracedCollective> collective_trace();

/// Runs all pending work on all devices, without counting as a host wait.
void synchronize();

/// What a caller reads with cudnnBackendGetAttribute on its way to a plan.
enum class CudnnQuery { kNone, kConfigCount, kConfigs, kEngine, kNotes, kWorkspace };

enum class AttentionDefect {
  kNone,
  kNanFromLowScores,  ///< dq is NaN for each query whose log-sum-exp is below -88.7.
  kIgnoresTheMask,
};

/// Failures that real machines have and that a test can ask for.
struct Faults {
  bool no_driver = false;
  /// Of every device: 90 is sm_90.
  int architecture = 90;
  /// What the libraries report, and whose defects they then have; 0 for the installed version.
  size_t cublaslt_version = 0;
  size_t cudnn_version = 0;
  /// Every launch fails as on a card that the program has no code for.
  bool no_kernel_image = false;
  /// Total bytes of each device, those in use included; -1 for the default.
  int64_t memory_limit = -1;
  bool no_gemm_epilogue = false;
  /// No algorithm unless every alignment preference is at least 16.
  bool no_unaligned_gemm = false;
  bool no_gemm_algorithm = false;
  /// No algorithm for a result of one row or one column. With a bias, the status is INVALID_VALUE.
  bool no_vector_gemm = false;
  /// Where split-K is allowed and would pay, the heuristic offers nothing else.
  bool only_split_gemm = false;
  /// Heuristic mode A gives nothing; FALLBACK works.
  bool no_convolution_heuristic = false;
  bool no_convolution_engine = false;
  /// The next so many calls of cublasLtMatmul return NOT_SUPPORTED, whatever the heuristic said.
  int declined_gemms = 0;
  /// The same for cudnnBackendExecute.
  int declined_convolutions = 0;
  CudnnQuery failing_cudnn_query = CudnnQuery::kNone;
  /// If not 0, the cudnnStatus_t with which finalising a heuristic fails, or running a plan.
  int cudnn_planning_status = 0;
  int cudnn_running_status = 0;
  /// Bytes added to the workspace of the plans that are made meanwhile.
  int64_t extra_convolution_workspace = 0;
  /// As in a build without its headers.
  bool no_cudnn_frontend = false;
  bool no_attention_engine = false;
  /// The next so many runs of an attention graph are declined.
  int declined_attentions = 0;
  AttentionDefect attention_defect = AttentionDefect::kNone;
  /// With fewer bytes free on the device, making a handle, planning and running fail to allocate.
  int64_t cublaslt_needs_bytes = 0;
  int64_t cudnn_needs_bytes = 0;
  /// The same for loading a kernel at its launch, for cudaGraphInstantiate, for the upload that
  /// precedes a graph's first launch, and for NCCL's start and collectives.
  int64_t kernels_need_bytes = 0;
  int64_t graphs_need_bytes = 0;
  int64_t graph_uploads_need_bytes = 0;
  int64_t nccl_needs_bytes = 0;
  /// cudaErrorNotReady is kept for cudaGetLastError, like a failure.
  bool not_ready_is_an_error = false;
  /// No collective ends, and nothing says so.
  bool nccl_hangs = false;
  /// ncclCommGetAsyncError gives ncclRemoteError, after which no collective ends.
  bool nccl_network_down = false;
  /// cudaEventQuery waits for the event, as it does when a thread that is stuck holds the driver's lock.
  bool queries_block = false;
  /// ncclCommAbort never returns.
  bool nccl_abort_blocks = false;
};

/// Replaces the faults of the whole process, and restores them on destruction.
class [[nodiscard]] FaultGuard {
 public:
  explicit FaultGuard(const Faults& faults);
  ~FaultGuard();
  FaultGuard(const FaultGuard&) = delete;
  FaultGuard& operator=(const FaultGuard&) = delete;

 private:
  Faults previous_;
};

/// Sorted names of the kernels that have a launch in this program which this process has not reached.
std::vector<std::string> kernels_never_launched();
/// Whether launches count for that from now on. At first they do.
void track_launched_kernels(bool on);

}  // namespace emulator
