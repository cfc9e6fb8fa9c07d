#pragma once

// Activation checkpointing runs a function twice: in the forward, and again in the backward for the tensors
// that it did not keep. If the second run differed from the first, the gradients would be wrong without a
// sign. So the first run is observed (which older tensors it reads and at what version, which ops it records,
// where the random generators stood), and the second starts from the same generators and is checked against
// that, op by op.

#include <unordered_map>

#include <lockstep/core/autograd/node.h>
#include <lockstep/core/ops/random.h>
#include <lockstep/core/tensor/op_observer.h>

namespace lockstep::detail {

class CheckpointedRun;

/// How to repeat a run, and what it did the first time.
struct ObservedRun {
  struct Op {
    std::string name;
    Shape shape;
    size_t fingerprint = 0;  ///< of its operands
  };

  /// A tensor from before the run.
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
  uint64_t first_epoch = 0;  ///< the run made the storages from this epoch up to `end_epoch`
  uint64_t end_epoch = 0;
  std::vector<Draws> generators = {};  ///< where each stood, the thread's own first
  std::vector<Op> ops = {};            ///< those of inner checkpoints too
  std::unordered_map<const Storage*, Read> reads = {};
};

/// While it exists, the thread's ops report to it, and to the observers of the checkpoints around it.
class [[nodiscard]] RunObserver final : public OpObserver {
 public:
  /// For a first run.
  RunObserver();
  /// For a repetition, which gets the first run's random numbers, and is hidden from other observers.
  explicit RunObserver(const ObservedRun& repeated);
  RunObserver(const RunObserver&) = delete;
  RunObserver& operator=(const RunObserver&) = delete;
  ~RunObserver();

  void note_read(const Tensor& tensor, bool recorded) override;
  void note_op(const std::shared_ptr<OpNode>& node, std::span<const TensorOrScalar> inputs) override;
  void check_write(const char* op, const Tensor& destination) const override;
  std::shared_ptr<GeneratorImpl> generator_for(const std::shared_ptr<GeneratorImpl>& generator) override;
  /// After the function has returned.
  ObservedRun finish();

  bool repeats() const { return root_->repeated_ != nullptr; }

  // What this run made directly, in order.
  std::vector<std::shared_ptr<OpNode>> nodes;
  std::vector<std::shared_ptr<CheckpointedRun>> checkpoints;

 private:
  void add_read(const Tensor& tensor, bool recorded);
  void add_op(const OpNode& node, std::span<const TensorOrScalar> inputs);

  OpObserver* previous_;
  RunObserver* outer_ = nullptr;
  RunObserver* root_ = this;  ///< the outermost
  ObservedRun run_;

  // For a repetition.
  const ObservedRun* repeated_ = nullptr;
  std::vector<ObservedRun::Draws> stand_ins_;  ///< the generators that it draws from instead of the real ones
  std::shared_ptr<GeneratorImpl> previous_generator_;
};

/// The innermost one of this thread, or null. No other class is an `OpObserver`.
inline RunObserver* current_run_observer() { return static_cast<RunObserver*>(current_observer); }

}  // namespace lockstep::detail
