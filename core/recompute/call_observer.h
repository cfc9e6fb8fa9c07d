#pragma once

// Watching a checkpointed function run, so that it can be repeated and the repetition checked.

#include <unordered_map>

#include <lockstep/core/autograd/node.h>
#include <lockstep/core/ops/random.h>

namespace lockstep::detail {

/// How to repeat a call, and what it did the first time.
struct ObservedCall {
  struct Op {
    std::string name;
    Shape shape;
    size_t fingerprint = 0;  ///< of its operands
  };

  /// A tensor from before the call.
  struct Read {
    std::weak_ptr<Storage> storage;
    uint64_t version = 0;
    std::string name;
    Shape shape;
    bool recorded = false;  ///< whether a recorded op took it
  };

  struct Draws {
    std::shared_ptr<GeneratorImpl> original;
    std::shared_ptr<GeneratorImpl> copy;
  };

  /// Refuses a tensor that has changed or is gone.
  void check_reads() const;

  std::function<void()> function = {};
  Modes modes = {};
  uint64_t first_epoch = 0;  ///< the call made the storages from this epoch up to `end_epoch`
  uint64_t end_epoch = 0;
  std::vector<Draws> generators = {};  ///< where each stood, the thread's own first
  std::vector<Op> ops = {};            ///< those of inner checkpoints too
  std::unordered_map<const Storage*, Read> reads = {};
};

/// While it exists, the thread's ops report to it, and to the tapes of the checkpoints around it.
class [[nodiscard]] CallObserver {
 public:
  /// For a first call.
  CallObserver();
  /// For a repetition, which gets the recipe's modes and random numbers, and is hidden from other tapes.
  explicit CallObserver(const ObservedCall& repeated);
  CallObserver(const CallObserver&) = delete;
  CallObserver& operator=(const CallObserver&) = delete;
  ~CallObserver();

  void note_read(const Tensor& tensor, bool recorded = false);
  void note_op(const std::shared_ptr<OpNode>& node, std::span<const TensorOrScalar> inputs);
  /// Refuses a write that a repetition would make a second time.
  void check_write(const char* op, const Tensor& destination) const;
  /// What to draw from instead of `generator`.
  std::shared_ptr<GeneratorImpl> generator_for(const std::shared_ptr<GeneratorImpl>& generator);
  /// After the function has returned.
  ObservedCall finish();

  bool repeats() const { return root_->repeated_ != nullptr; }

  // What this call made directly, in order.
  std::vector<std::shared_ptr<OpNode>> nodes;
  std::vector<std::shared_ptr<CheckpointedCall>> checkpoints;

 private:
  void add_read(const Tensor& tensor, bool recorded);
  void add_op(const OpNode& node, std::span<const TensorOrScalar> inputs);

  CallObserver* previous_;
  CallObserver* outer_ = nullptr;
  CallObserver* root_ = this;
  ObservedCall call_;

  // For a repetition.
  const ObservedCall* repeated_ = nullptr;
  std::vector<ObservedCall::Draws> stand_ins_;
  std::shared_ptr<GeneratorImpl> previous_generator_;
};

inline constinit thread_local CallObserver* current_observer = nullptr;

/// Tells a checkpoint what an op reads. What is read under `NoGrad` is bookkeeping, such as running
/// statistics.
inline void note_reads(std::span<const TensorOrScalar> operands) {
  if (current_observer == nullptr || !thread_modes.grad) return;
  for (const TensorOrScalar& operand : operands) current_observer->note_read(operand.tensor());
}

}  // namespace lockstep::detail
