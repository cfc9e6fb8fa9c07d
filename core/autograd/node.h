#pragma once

// The autograd graph, and how an op adds itself to it.
//
// A tensor that requires a gradient points to a node, and an op's node points to the nodes of its inputs.
// Nothing points the other way, so a graph lives exactly as long as some result of it. An op ends with
// `record`:
//
//   return record("exp", y, {x}, {y}, [](GradContext& ctx) { ctx.give(0, ctx.grad() * ctx.saved(0)); });
//
// That names the op, its result, its inputs, what its gradient needs, and the gradient itself in ordinary
// ops. Under `create_graph` those are recorded in turn, which gives the second derivative.
//
// An op with several results is one node too. Each result has a small node of its own, which only passes its
// gradient on, so the op's gradient function runs once and sees them all.

#include <functional>
#include <span>

#include <lockstep/core/tensor/memory_format.h>
#include <lockstep/core/tensor/modes.h>

namespace lockstep::detail {

/// Stands for one tensor in the graph, and describes the gradient that it takes.
struct Node {
  enum class Kind {
    Op,       ///< an `OpNode`
    Leaf,     ///< a `Leaf`
    Barrier,  ///< a result of `grad` without `create_graph`, which it is an error to differentiate
  };

  Node(Kind node_kind, const Tensor& tensor)
      : kind(node_kind),
        shape(tensor.shape()),
        dtype(tensor.dtype()),
        device(tensor.device()),
        format(format_of(tensor)) {}

  Kind kind;
  Shape shape;
  DType dtype;
  Device device;
  MemoryFormat format;    ///< in which its gradients are summed, and shown to the user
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

/// Gives saved tensors back after an activation checkpoint has dropped them; see recompute/.
class Recomputable {
 public:
  /// Refuses what would stop `restore`, as far as that is known without running the function.
  virtual void check() const = 0;
  /// Calls the function again, and hands their saved tensors back to the nodes that are `due`.
  virtual void restore() = 0;

 protected:
  ~Recomputable() = default;
};

class GradContext;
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
  std::shared_ptr<Recomputable> checkpoint;  ///< what recomputes the dropped tensors
  bool due = false;                          ///< whether a backward is going to need them
  bool tf32 = thread_modes.tf32;             ///< the forward's choice, which `backward` runs under
  /// It has its one input's elements in their order, as a view or autocast's cast has. `GradContext::deposit`
  /// reaches through such a node.
  bool keeps_elements = false;
  /// Its gradient function can add two arrays on its way; see `GradContext::addend`.
  bool takes_addend = false;
  /// For one of several results: which. Then its one input is the op, and it has no `backward`.
  int output_index = -1;
};

/// The array that collects an input's gradient, for a kernel that can add to it without a temporary.
struct Deposit {
  const Tensor& buffer;
  bool accumulate;  ///< else it holds nothing yet
  double factor;    ///< what the contribution is multiplied by
  /// A further weight and a loss scale that only the device knows. They act as in `kernels::Accumulate`.
  const double* weight = nullptr;
  const float* scale = nullptr;
};
using Depositor = std::function<void(const Deposit&)>;

/// Takes a view with ordinary ops, and so records it under `create_graph`. It must hold no tensors or
/// references.
using ViewOf = std::function<Tensor(const Tensor& whole)>;

/// What an op's gradient function sees. It runs with autocast off, and records only under `create_graph`.
class GradContext {
 public:
  /// Whether anything is going to use the gradient of that input.
  virtual bool needs(int input) const = 0;
  /// Hands over an input's gradient. Broadcast dimensions are summed, and dtype and device converted.
  virtual void give(int input, const Tensor& gradient) = 0;
  /// In place of `give`, if it returns true: `write` has been called on the f32 or f64 array that collects
  /// the gradient.
  virtual bool deposit(int input, const Depositor& write) = 0;
  /// In place of `give`, for a gradient that is zero outside a view of the input. It costs only the view's
  /// size.
  virtual void give_to_view(int input, const Tensor& gradient, const ViewOf& view_of) = 0;

  /// In place of `give`, for a kernel that adds to a few elements: the f32 or f64 array that has collected
  /// the input's gradient so far. Undefined if the gradient has to be given, as under `create_graph`.
  virtual Tensor collected(int input) = 0;

  /// For a kernel that can add it on its way: takes what has flowed into that input so far, which the next
  /// `give` must then include. It is contiguous and in the input's dtype, or else undefined.
  virtual Tensor take_waiting(int input) = 0;

  /// For an op that `takes_addend`: if this is defined, the result's gradient is its sum with `grad()`. The
  /// two have one dtype.
  virtual Tensor addend() const = 0;

  /// See `BackwardContext`.
  virtual Tensor loss_scale() const = 0;

  /// The gradient of a result. Among several it is undefined if nothing flowed there.
  Tensor grad(size_t output) const { return output < grads_.size() ? grads_[output] : Tensor(); }
  const Tensor& grad() const { return grads_.front(); }
  const Shape& input_shape(int input) const { return node_.inputs[input]->shape; }
  DType input_dtype(int input) const { return node_.inputs[input]->dtype; }
  /// What the op has saved, in the order of `record`.
  TensorOrScalar operand(int index) const;
  Tensor saved(int index) const { return operand(index).tensor(); }
  /// For one of several results, which the op has saved detached: under `create_graph` it is back in the
  /// graph.
  Tensor saved_result(int index, int output) const;

 protected:
  GradContext(OpNode& node, std::span<const Tensor> grads) : node_(node), grads_(grads) {}
  ~GradContext() = default;
  const OpNode& node() const { return node_; }

 private:
  OpNode& node_;
  std::span<const Tensor> grads_;
};

/// `tensor`, or a copy if it is a gradient buffer, for a pass that may write that buffer before reading this.
inline Tensor safe_from_accumulation(const Tensor& tensor) {
  return tensor.impl().storage->is_gradient ? tensor.clone() : tensor;
}

// The two halves of `record`, for an op with a list of inputs. Checkpoints and `DetectAnomaly` see every op's
// result in the first.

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

/// `record` for an op that keeps the elements of `x` in their order.
Tensor record_same_elements(const char* op, Tensor output, const Tensor& x);

/// `attach` for several results, of which the floating-point ones get a gradient.
void attach_outputs(const char* op, std::span<const Tensor> outputs, std::span<const TensorOrScalar> inputs,
                    std::span<const Saved> saved, BackwardFunction backward);

/// `record` for several results of one input. The op saves nothing.
void record_outputs(const char* op, std::span<const Tensor> outputs, const Tensor& x,
                    BackwardFunction backward);

}  // namespace lockstep::detail
