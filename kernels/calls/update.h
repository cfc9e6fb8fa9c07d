#pragma once

// The kernels of training's update. All pointers lead to device memory.
//
// A step has to clip by the norm of all gradients, and to skip if any is not finite, without the host waiting
// to learn either. So it is three launches over a table with a row, or `Slot`, for each parameter:
//
//   ChunkNorms   reads the gradients, and writes a norm for every 16,384 elements
//   Settle       one block: sums those, decides, and writes each slot's `Coefficients`
//   ApplyUpdate  updates weights and moments by those coefficients, or does nothing where they are not active

#include <lockstep/kernels/dtype.h>
#include <lockstep/kernels/runtime/runtime.h>
#include <lockstep/kernels/schedule.h>

namespace lockstep::kernels {

/// grad (+)= incoming * weight / scale, on contiguous arrays. Weight 0 discards even NaN.
struct Accumulate {
  void* grad = nullptr;  ///< in the compute type of `incoming_dtype`
  const void* incoming = nullptr;
  DType incoming_dtype = DType::F32;
  int64_t numel = 0;
  const float* scale = nullptr;    ///< optional
  const double* weight = nullptr;  ///< optional
  bool overwrite = false;

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

/// Tensors are cut into chunks of this many elements, so that work is even whatever their sizes.
constexpr int64_t kChunk = 16384;

/// A parameter that has a gradient. Its arrays are contiguous, and all f32 or all f64.
///
/// If the optimizer is sharded, the arrays and `numel` are only this rank's piece of the parameter, which
/// starts on a chunk and may be empty. The other ranks' chunks keep their numbers here, and count as empty.
struct Slot {
  void* weight = nullptr;
  void* grad = nullptr;
  void* first_moment = nullptr;     ///< null without momentum
  void* second_moment = nullptr;    ///< null for SGD
  void* copy = nullptr;             ///< the 16-bit copy of the weight, if there is one
  const double* divisor = nullptr;  ///< what a weighted gradient has to be divided by
  int64_t numel = 0;
  int64_t first_chunk = 0;
  int32_t parameter = 0;  ///< its position in the optimizer
  int16_t group = 0;
  DType dtype = DType::F32;
  DType copy_dtype = DType::F16;
  int64_t skipped_chunks = 0;  ///< of the parameter, before this rank's piece
};

struct SlotTable {
  const Slot* slots = nullptr;
  int64_t size = 0;
  int64_t chunks = 0;
  double* chunk_norms = nullptr;
  /// On several ranks, the last chunks may be this rank's own. Their place in the norm is then taken by the
  /// sum of the squares of all ranks' own gradients.
  int64_t local_chunks = 0;
  const double* local_squares = nullptr;
};

enum class RuleKind : int64_t { Adam, AdamW, Sgd, Nesterov, Adafactor, Own };

struct AdamSettings {
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;

  friend bool operator==(const AdamSettings&, const AdamSettings&) = default;
};

struct SgdSettings {
  double momentum = 0;
  double dampening = 0;

  friend bool operator==(const SgdSettings&, const SgdSettings&) = default;
};

struct AdafactorSettings {
  enum class Rate : int32_t { Given, Relative, RelativeWithWarmup };
  static constexpr double kLargestRelativeStep = 1e-2;

  double beta1 = 0;
  double decay_rate = 0;
  double least_square = 0;  ///< added to each squared gradient
  double least_scale = 0;   ///< of a parameter
  double clip_threshold = 0;
  int32_t scale_parameter = 0;
  Rate rate = Rate::Given;

  friend bool operator==(const AdafactorSettings&, const AdafactorSettings&) = default;
};

/// The settings of one parameter group. Of the last three, only the rule's own is set; a user's rule has
/// `adam` and `sgd`.
struct Hyperparameters {
  RuleKind rule = RuleKind::Adam;
  double lr = 0;
  double weight_decay = 0;
  AdamSettings adam = {};
  SgdSettings sgd = {};
  AdafactorSettings adafactor = {};

  friend bool operator==(const Hyperparameters&, const Hyperparameters&) = default;
};

/// What `Settle` decides for one slot.
template <class T>
struct Coefficients {
  bool active;  ///< false in a skipped step
  bool nesterov;
  T grad_factor;  ///< clipping, and the division by the total weight
  /// The share of the weight that is added to the gradient, or by Adafactor to its normalised update.
  T decay;
  T shrink;                      ///< AdamW's decay: what the weight is multiplied by
  T keep1, take1, keep2, take2;  ///< moment = keep * moment + take * new
  T step_size;
  T root_correction;  ///< 1 / sqrt(1 - beta2^t)
  T eps;
};

/// An optimizer's running record.
struct StepStatus {
  int64_t applied = 0;
  int64_t skipped = 0;
  int64_t skipped_in_a_row = 0;
  int64_t culprit = -1;  ///< the last step's first parameter with a non-finite gradient
  int64_t faulted = 0;   ///< whether an out-of-range index stopped the last step
  double norm = 0;
};

/// One optimizer's part in a step.
struct Participant {
  SlotTable table = {};
  const Hyperparameters* groups = nullptr;
  int64_t* steps = nullptr;                      ///< per parameter
  Coefficients<double>* coefficients = nullptr;  ///< per slot
  StepStatus* status = nullptr;
  optim::Schedule schedule = {};
  double max_norm = 0;
};

struct ScaleCounters {
  int64_t clean_steps = 0;
  int64_t halved = 0;  ///< whether the latest backward has cost a halving already
};

/// A loss scale that the step's gradients were computed under.
struct ScaleUpdate {
  static constexpr float kSmallest = 0x1p-14F;
  // Without a ceiling, a long run of zero gradients would raise the scale so far that coming back
  // down would look like divergence.
  static constexpr float kLargest = 0x1p32F;

  float* scale = nullptr;
  ScaleCounters* counters = nullptr;
  int64_t growth_interval = 0;
  int64_t new_backward = 0;  ///< whether a backward has used it since its last step
};

/// Pass 1: the norm of each chunk of the true gradient.
struct ChunkNorms {
  SlotTable table = {};

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

/// Decides a step for all participants at once: norms, skipping, counts, rates and loss scales.
struct Settle {
  const Participant* participants = nullptr;
  int64_t participant_count = 0;
  const ScaleUpdate* scales = nullptr;
  int64_t scale_count = 0;
  const Fault* fault = nullptr;
  const double* faulted_ranks = nullptr;  ///< optional: how many ranks have a fault pending
  float* norms = nullptr;                 ///< per participant
  bool* skipped = nullptr;

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

/// Pass 2: reads gradient, weight and moments; writes weight, moments and the 16-bit copy.
struct ApplyUpdate {
  SlotTable table = {};
  const Coefficients<double>* coefficients = nullptr;

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

/// Clipping on its own, after `ChunkNorms`: scales the gradients down to `max_norm`.
struct Clip {
  SlotTable table = {};
  double max_norm = 0;
  void* norm = nullptr;  ///< before clipping
  DType norm_dtype = DType::F32;
  double* factor = nullptr;  ///< scratch

  void on_cpu() const;
  void on_cuda(cuda::Stream& stream) const;
};

}  // namespace lockstep::kernels
