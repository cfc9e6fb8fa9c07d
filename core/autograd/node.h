#pragma once

// The autograd graph, and how an op adds itself to it.

#include <functional>
#include <span>

#include <lockstep/core/tensor/modes.h>
#include <lockstep/core/tensor/tensor_impl.h>

namespace lockstep::detail {

/// Stands for one tensor in the graph, and describes the gradient that it takes.
struct Node {
  enum class Kind {
    Op,
    Leaf,
    Barrier,  ///< a result of `grad` without `create_graph`
  };

  Node(Kind node_kind, const Tensor& tensor)
      : kind(node_kind), shape(tensor.shape()), dtype(tensor.dtype()), device(tensor.device()) {}

  Kind kind;
  Shape shape;
  DType dtype;
  Device device;
  uint64_t sequence = 0;  ///< larger than that of every input, so sorting by it orders the graph
};

/// A set of an op's inputs, one bit each.
enum class InputSet : uint32_t { All = ~0U };
template <int... Inputs>
constexpr InputSet kFor = static_cast<InputSet>(((1U << Inputs) | ...));

/// A value that the gradients of some inputs need. It is kept only if one of them requires a gradient.
struct Saved {
  Saved(TensorOrScalar saved_value, InputSet inputs = InputSet::All)
      : value(std::move(saved_value)), needed_by(static_cast<uint32_t>(inputs)) {}
  Saved(const Tensor& tensor) : Saved(TensorOrScalar(tensor)) {}

  /// Whether a checkpoint has taken its storage, until it is recomputed.
  bool dropped() const { return value.tensor().defined() && value.tensor().impl().storage == nullptr; }

  TensorOrScalar value;
  uint32_t needed_by;
  uint64_t version = 0;
  bool is_output = false;  ///< then `value` is detached, to avoid a cycle
  bool released = false;
};

class GradContext;
class CheckpointedCall;
/// Must hold no tensors: those belong in `Saved`, where they are checked and released.
using BackwardFunction = std::function<void(GradContext&)>;

struct OpNode : Node, std::enable_shared_from_this<OpNode> {
  OpNode(const char* op, const Tensor& output) : Node(Kind::Op, output), name(op) {}

  /// Refuses a saved value that was released or has changed.
  void check(const Saved& value) const;
  /// After a pass that does not retain the graph.
  void release_saved();
  /// For a checkpoint. Returns whether there is anything to recompute.
  bool drop_saved();

  const char* name;
  std::vector<std::shared_ptr<Node>> inputs;  ///< null where no gradient is required
  std::vector<Saved> saved;
  BackwardFunction backward;
  std::shared_ptr<CheckpointedCall> checkpoint;  ///< what recomputes the dropped tensors
  bool due = false;                              ///< whether a pass is going to need them
  bool tf32 = thread_modes.tf32;                 ///< the forward's choice, which `backward` runs under
};

/// A leaf's gradient buffer, for a kernel that can add to it without a temporary.
struct Deposit {
  const Tensor& buffer;
  bool accumulate;  ///< else it holds nothing yet
  double factor;    ///< what the contribution is multiplied by
};
using Depositor = std::function<void(const Deposit&)>;

/// What an op's gradient function sees. It runs with autocast off, and records only under `create_graph`.
class GradContext {
 public:
  virtual bool needs(int input) const = 0;
  /// Hands over an input's gradient. Broadcast dimensions are summed, and dtype and device converted.
  virtual void give(int input, const Tensor& gradient) = 0;
  /// In place of `give`, if it returns true: `write` has been called on the f32 or f64 array that collects
  /// it.
  virtual bool deposit(int input, const Depositor& write) = 0;

  const Tensor& grad() const { return grad_; }
  const Shape& input_shape(int input) const { return node_.inputs[input]->shape; }
  TensorOrScalar operand(int index) const;
  Tensor saved(int index) const { return operand(index).tensor(); }

 protected:
  GradContext(OpNode& node, Tensor grad) : node_(node), grad_(std::move(grad)) {}
  ~GradContext() = default;
  const OpNode& node() const { return node_; }

 private:
  OpNode& node_;
  Tensor grad_;
};

using Operands = std::initializer_list<TensorOrScalar>;

/// `tensor`, or a copy if it is a gradient buffer, for a pass that may write that buffer before reading this.
inline Tensor safe_from_accumulation(const Tensor& tensor) {
  return tensor.impl().storage->is_gradient ? tensor.clone() : tensor;
}

/// Every op's result passes here, where checkpoints and `DetectAnomaly` see it.
bool should_record(const char* op, const Tensor& output, std::span<const TensorOrScalar> inputs);
OpNode& attach(const char* op, const Tensor& output, std::span<const TensorOrScalar> inputs,
               std::span<const Saved> saved, BackwardFunction backward);

/// Returns `output`, a new tensor, recorded as the result of `op` if any input requires a gradient.
template <class Function>
Tensor record(const char* op, Tensor output, Operands inputs, std::initializer_list<Saved> saved,
              Function backward) {
  if (should_record(op, output, inputs)) attach(op, output, inputs, saved, std::move(backward));
  return output;
}

}  // namespace lockstep::detail
