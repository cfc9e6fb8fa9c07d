#pragma once

// How ops report to an activation checkpoint, which has to know all that its function reads and does in order
// to run it again. recompute/run_observer.h implements it.

#include <span>

#include <lockstep/core/tensor/modes.h>
#include <lockstep/core/tensor/tensor_impl.h>

namespace lockstep::detail {

struct GeneratorImpl;
struct OpNode;

class OpObserver {
 public:
  /// `recorded` if the op that reads it is in the autograd graph.
  virtual void note_read(const Tensor& tensor, bool recorded) = 0;
  virtual void note_op(const std::shared_ptr<OpNode>& node, std::span<const TensorOrScalar> inputs) = 0;
  /// Refuses an in-place write that a recomputation would make a second time.
  virtual void check_write(const char* op, const Tensor& destination) const = 0;
  /// What to draw from instead of `generator`, so that a recomputation gets the forward's numbers.
  virtual std::shared_ptr<GeneratorImpl> generator_for(const std::shared_ptr<GeneratorImpl>& generator) = 0;

  const uint64_t number = ++made_;  ///< different for each, and never 0
  /// The storages that got a 16-bit copy during its run. Those serve only that run, and are freed with it.
  std::vector<std::weak_ptr<Storage>> with_narrow_copies;

 protected:
  ~OpObserver() {
    for (const std::weak_ptr<Storage>& each : with_narrow_copies) {
      if (const std::shared_ptr<Storage> storage = each.lock()) storage->narrow_copy.reset();
    }
  }

 private:
  static inline std::atomic<uint64_t> made_ = 0;
};

/// Set while this thread runs a checkpointed function.
inline constinit thread_local OpObserver* current_observer = nullptr;

/// Reads under `NoGrad` are left out: they are bookkeeping, such as running statistics.
inline void note_reads(std::span<const TensorOrScalar> operands) {
  if (current_observer == nullptr || !thread_modes.grad) return;
  for (const TensorOrScalar& operand : operands) current_observer->note_read(operand.tensor(), false);
}

}  // namespace lockstep::detail
