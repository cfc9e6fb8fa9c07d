#include <algorithm>
#include <atomic>

#include <lockstep/core/autograd/anomaly.h>
#include <lockstep/core/autograd/node.h>
#include <lockstep/core/tensor/op_observer.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep::detail {
namespace {

bool requires_grad(const TensorOrScalar& value) {
  return value.tensor().defined() && value.tensor().requires_grad();
}

/// Deleting a node drops its inputs, and so on down a chain of any length. Only the outermost call
/// deletes; the nested ones queue their node for it.
void delete_without_recursion(OpNode* node) {
  thread_local std::vector<OpNode*>* queue = nullptr;
  if (queue != nullptr) return queue->push_back(node);
  std::vector<OpNode*> doomed;
  queue = &doomed;
  delete node;
  while (!doomed.empty()) {
    const OpNode* next = doomed.back();
    doomed.pop_back();
    delete next;
  }
  queue = nullptr;
}

std::shared_ptr<OpNode> make_node(const char* op, const Tensor& output) {
  static std::atomic<uint64_t> next_sequence = 1;
  std::shared_ptr<OpNode> node(new OpNode(op, output), delete_without_recursion);
  node->sequence = next_sequence.fetch_add(1, std::memory_order_relaxed);
  return node;
}

void attach_result(const std::shared_ptr<OpNode>& op, const Tensor& output, int index) {
  if (!is_floating_point(output.dtype())) return;
  std::shared_ptr<OpNode> result = make_node(op->name, output);
  result->inputs = {op};
  result->output_index = index;
  output.impl().node = std::move(result);
}

}  // namespace

void OpNode::check(const Saved& value) const {
  if (value.released) {
    fail("backward: the tensors that ", name,
         " saved were freed by an earlier pass through this graph; give that pass "
         "{.retain_graph = true}, or detach() what is carried over between iterations");
  }
  const Tensor& tensor = value.value.tensor();
  if (tensor.defined() && !value.dropped() && version(tensor) != value.version) {
    fail("backward: ", tensor.name().empty() ? "a tensor" : tensor.name(), " of shape ", tensor.shape(),
         " that ", name, " saved was changed in place (version ", value.version, ", now ", version(tensor),
         "); run backward before the optimizer's step or the write, or repeat the forward");
  }
}

void OpNode::release_saved() {
  for (Saved& entry : saved) {
    if (!entry.value.tensor().defined()) continue;
    entry.value = {};
    entry.released = true;
  }
  checkpoint.reset();
}

bool OpNode::drop_saved() {
  for (Saved& entry : saved) {
    const Tensor& tensor = entry.value.tensor();
    if (!tensor.defined() || entry.dropped()) continue;
    const std::shared_ptr<Node>& source = tensor.impl().node;
    // Dropping a leaf would free nothing. A tensor that was written since is kept too, so that `check` can
    // refuse it.
    if ((source && source->kind == Kind::Leaf) || version(tensor) != entry.version) continue;
    auto hollow = std::make_shared<TensorImpl>();
    hollow->node = source;
    entry.value = Tensor(std::move(hollow));
  }
  return std::ranges::any_of(saved, &Saved::dropped);
}

TensorOrScalar GradContext::operand(int index) const {
  const Saved& saved = node_.saved[index];
  if (saved.dropped()) {
    node_.due = true;
    node_.checkpoint->restore();
  }
  node_.check(saved);
  if (!saved.is_output || !thread_modes.grad) return saved.value;
  Tensor output = saved.value.tensor().detach();
  output.impl().node = node_.shared_from_this();
  return output;
}

Tensor GradContext::saved_result(int index, int output) const {
  const Tensor result = saved(index).detach();
  if (thread_modes.grad) attach_result(node_.shared_from_this(), result, output);
  return result;
}

bool should_record(const char* op, const Tensor& output, std::span<const TensorOrScalar> inputs) {
  note_reads(inputs);
  if (checks_ops()) [[unlikely]]
    check_result(op, output, inputs);
  return thread_modes.grad && std::ranges::any_of(inputs, requires_grad) && is_floating_point(output.dtype());
}

OpNode& attach(const char* op, const Tensor& output, std::span<const TensorOrScalar> inputs,
               std::span<const Saved> saved, BackwardFunction backward) {
  const std::shared_ptr<OpNode> node = make_node(op, output);
  node->backward = std::move(backward);

  uint32_t differentiable = 0;
  node->inputs.resize(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!requires_grad(inputs[i])) continue;
    node->inputs[i] = inputs[i].tensor().impl().node;
    differentiable |= 1U << std::min<size_t>(i, 31);
  }

  node->saved.assign(saved.begin(), saved.end());
  for (Saved& entry : node->saved) {
    if ((entry.needed_by & differentiable) == 0) entry.value = {};
    if (!entry.value.tensor().defined()) continue;
    entry.is_output = entry.value.tensor().is_same(output);
    entry.value = safe_from_accumulation(entry.is_output ? output.detach() : entry.value.tensor());
    entry.version = version(entry.value.tensor());
  }
  if (current_observer != nullptr) current_observer->note_op(node, inputs);
  output.impl().node = node;
  return *node;
}

Tensor record_same_elements(const char* op, Tensor output, const Tensor& x) {
  const TensorOrScalar input[] = {x};
  if (!should_record(op, output, input)) return output;
  attach(op, output, input, {}, [](GradContext& ctx) {
    ctx.give(0,
             ctx.grad().shape() == ctx.input_shape(0) ? ctx.grad() : ctx.grad().reshape(ctx.input_shape(0)));
  }).keeps_elements = true;
  return output;
}

void record_outputs(const char* op, std::span<const Tensor> outputs, const Tensor& x,
                    BackwardFunction backward) {
  const TensorOrScalar input[] = {x};
  if (outputs.empty() || !should_record(op, outputs.front(), input)) return;
  attach_outputs(op, outputs, input, {}, std::move(backward));
}

void attach_outputs(const char* op, std::span<const Tensor> outputs, std::span<const TensorOrScalar> inputs,
                    std::span<const Saved> saved, BackwardFunction backward) {
  const Tensor stand_in = outputs.front().detach();
  const std::shared_ptr<OpNode> node =
      attach(op, stand_in, inputs, saved, std::move(backward)).shared_from_this();
  for (size_t i = 0; i < outputs.size(); ++i) attach_result(node, outputs[i], static_cast<int>(i));
}

}  // namespace lockstep::detail
