#include <algorithm>
#include <array>
#include <memory_resource>
#include <unordered_set>

#include <lockstep/core/autograd/anomaly.h>
#include <lockstep/core/autograd/backward_pass.h>
#include <lockstep/core/autograd/sum.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/core/tensor/narrow_copy.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/kernels/runtime/fail.h>
#include <lockstep/kernels/runtime/trace.h>

namespace lockstep::detail {
namespace {

/// Leaves all have sequence 0, so the address breaks ties.
bool precedes(const Node* a, const Node* b) {
  return a->sequence != b->sequence ? a->sequence < b->sequence : std::less<>()(a, b);
}

std::vector<Node*> nodes_below(const char* op, Node* root) {
  std::array<std::byte, 4096> first_block;
  std::pmr::monotonic_buffer_resource arena(first_block.data(), first_block.size());
  std::pmr::unordered_set<Node*> seen(&arena);
  std::vector<Node*> nodes{root};
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (nodes[i]->kind == Node::Kind::Barrier) {
      fail(op,
           ": this depends on a result of grad() that was taken without create_graph, so its share of the "
           "gradient "
           "would be lost; pass {.create_graph = true} to grad(), or detach() its result to use it as a "
           "constant");
    }
    if (nodes[i]->kind != Node::Kind::Op) continue;
    for (const auto& input : static_cast<OpNode*>(nodes[i])->inputs) {
      if (input && seen.insert(input.get()).second) nodes.push_back(input.get());
    }
  }
  std::ranges::sort(nodes, precedes);
  return nodes;
}

bool keeps_elements(const Node& node) {
  return node.kind == Node::Kind::Op && static_cast<const OpNode&>(node).keeps_elements;
}

bool takes_addend(const Node& node) {
  return node.kind == Node::Kind::Op && static_cast<const OpNode&>(node).takes_addend;
}

Tensor zeros_for(const Node& node, DType dtype) {
  return laid_out(zeros(node.shape, {.dtype = dtype, .device = node.device}), node.format);
}

}  // namespace

class BackwardPass::Context final : public GradContext {
 public:
  Context(BackwardPass& pass, Task& task, std::span<const Tensor> gradients, const LeafSink& sink)
      : GradContext(*static_cast<OpNode*>(task.node), gradients),
        pass_(pass),
        edges_(&pass.edges_[task.first_edge]),
        addend_(std::move(task.addend)),
        sink_(sink) {}

  bool needs(int input) const override { return edges_[input] >= 0; }

  void give(int input, const Tensor& gradient) override {
    if (!needs(input)) return;
    if (detecting_anomalies) check_gradient(node(), input, gradient);
    pass_.deliver(pass_.tasks_[edges_[input]], gradient, sink_);
  }

  bool deposit(int input, const Depositor& write) override {
    if (!needs(input) || detecting_anomalies) return false;
    return pass_.deposit(pass_.tasks_[edges_[input]], grad(), write, sink_);
  }

  void give_to_view(int input, const Tensor& gradient, const ViewOf& view_of) override {
    if (needs(input)) add_to_view(pass_.tasks_[edges_[input]], gradient, view_of, sink_);
  }

  Tensor collected(int input) override {
    Task& task = pass_.tasks_[edges_[input]];
    if (thread_modes.grad || detecting_anomalies || task.node->device != grad().device()) return {};
    ++task.contributions;
    return own_gradient(task, kernels::compute_dtype(task.node->dtype));
  }

  Tensor take_waiting(int input) override {
    Task& task = pass_.tasks_[edges_[input]];
    const Tensor& waiting = task.gradient;
    // A 16-bit sum may be rounded only with its last contribution.
    const bool would_round =
        task.node->dtype != kernels::compute_dtype(task.node->dtype) && task.contributions + 1 < task.uses;
    if (thread_modes.grad || detecting_anomalies || would_round || !waiting.defined() ||
        !waiting.is_contiguous() || waiting.dtype() != task.node->dtype ||
        waiting.device() != grad().device())
      return {};
    task.owns_gradient = false;
    return std::exchange(task.gradient, {});
  }

  Tensor addend() const override { return addend_; }

  // A copy, since the scale changes in place. A CPU scalar costs no launch, and joins tensors on any device.
  Tensor loss_scale() const override {
    if (pass_.loss_scale_.defined()) return pass_.loss_scale_.clone().to(grad().device());
    Tensor one = allocate("backward", {}, DType::F32, Device::cpu());
    *data<float>(one) = 1;
    return one;
  }

 private:
  BackwardPass& pass_;
  const int* edges_;
  Tensor addend_;
  const LeafSink& sink_;
};

BackwardPass::BackwardPass(const char* op, const Tensor& root,
                           const std::function<bool(const Node&)>& is_target)
    : root_(root.impl().node) {
  if (!root.requires_grad()) {
    fail(op,
         ": the tensor does not require a gradient; it was computed under NoGrad, or only from tensors that "
         "are frozen, detached or lack requires_grad_()");
  }
  const std::vector<Node*> nodes = nodes_below(op, root_.get());
  tasks_.reserve(nodes.size());
  for (Node* node : nodes) {
    plan(tasks_.emplace_back(Task{.node = node, .target = is_target(*node), .first_edge = edges_.size()}));
  }
}

/// The tasks of its inputs have been planned already.
void BackwardPass::plan(Task& task) {
  if (task.node->kind != Node::Kind::Op) return;
  auto& node = *static_cast<OpNode*>(task.node);
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const int input = node.inputs[i] ? find(node.inputs[i].get()) : -1;
    const bool needed = input >= 0 && (tasks_[input].target || tasks_[input].needed_inputs != 0);
    edges_.push_back(needed ? input : -1);
    if (!needed) continue;
    task.needed_inputs |= 1U << std::min<size_t>(i, 31);
    tasks_[input].pending_uses = ++tasks_[input].uses;
  }
  for (const Saved& saved : node.saved) {
    if ((saved.needed_by & task.needed_inputs) != 0) node.check(saved);
  }
  if (!node.checkpoint || task.needed_inputs == 0) return;
  node.due = true;
  if (node.checkpoint.get() != checked_) node.checkpoint->check();
  checked_ = node.checkpoint.get();
}

int BackwardPass::find(const Node* node) const {
  const auto position = std::ranges::lower_bound(tasks_, node, precedes, &Task::node);
  return position != tasks_.end() && position->node == node ? static_cast<int>(position - tasks_.begin())
                                                            : -1;
}

std::vector<Leaf*> BackwardPass::target_leaves() const {
  std::vector<Leaf*> leaves;
  for (const Task& task : tasks_) {
    if (task.target && task.node->kind == Node::Kind::Leaf) leaves.push_back(static_cast<Leaf*>(task.node));
  }
  return leaves;
}

/// Finds the array in which this gradient will end up, past any views and casts. For a weight that is used
/// under autocast, that is the parameter's own fp32 gradient, so its 16-bit gradient never exists.
bool BackwardPass::deposit(Task& task, const Tensor& from, const Depositor& write, const LeafSink& sink) {
  Task* owner = &task;
  while (!owner->target && keeps_elements(*owner->node)) owner = &tasks_[edges_[owner->first_edge]];
  Node& node = *owner->node;
  // The devices can differ only if a parameter was moved after the forward.
  if (thread_modes.grad || node.dtype != kernels::compute_dtype(from.dtype()) || node.device != from.device())
    return false;
  const Shape& shape = task.node->shape;
  const auto write_in_shape = [&](const Deposit& into) {
    if (node.shape == shape) return write(into);
    write({into.buffer.view(shape), into.accumulate, into.factor, into.weight, into.scale});
  };
  if (sink.add && node.kind == Node::Kind::Leaf)
    return sink.deposit && sink.deposit(static_cast<Leaf&>(node), std::cref(write_in_shape));
  const bool adds = owner->gradient.defined();
  if (adds && !(owner->owns_gradient && owner->gradient.is_contiguous())) return false;
  if (!adds) owner->gradient = allocate("backward", node.shape, node.dtype, node.device);
  owner->owns_gradient = true;
  write_in_shape({owner->gradient, adds, 1});
  return true;
}

/// A 16-bit sum of many contributions would stop growing, so it is rounded only with the last one.
void BackwardPass::deliver(Task& task, const Tensor& gradient, const LeafSink& sink) {
  const Node& node = *task.node;
  const Tensor summed = sum_to(gradient, node.shape).to(node.device);
  if (sink.add && node.kind == Node::Kind::Leaf) {
    const kernels::Span span(kernels::SpanKind::Op, "accumulate_grad");
    if (task.target) sink.add(*static_cast<Leaf*>(task.node), summed);
    return;
  }
  const DType dtype = ++task.contributions < task.uses ? kernels::compute_dtype(node.dtype) : node.dtype;
  if (!task.gradient.defined()) {
    if (summed.dtype() == node.dtype) task.gradient = summed;
    // Such a copy is not recorded, so a higher derivative would stop at it.
    if (!task.gradient.defined() && !thread_modes.grad) task.gradient = narrow_copy_of(summed, dtype);
    if (!task.gradient.defined()) task.gradient = summed.to(dtype);
  } else if (thread_modes.grad) {
    task.gradient = (task.gradient.to(promote(dtype, task.gradient.dtype())) + summed).to(dtype);
  } else if (takes_addend(node) && task.contributions == task.uses && !task.target && !detecting_anomalies &&
             task.gradient.dtype() == node.dtype && summed.dtype() == node.dtype) {
    task.addend = summed;
  } else {
    const bool in_place = task.owns_gradient && task.gradient.dtype() == dtype;
    const Tensor total =
        in_place ? task.gradient : allocate("add", node.shape, dtype, node.device, node.format);
    map_into<formula::Add>("add", total, {task.gradient, summed}, dtype);
    task.gradient = total;
    task.owns_gradient = true;
  }
}

/// The gradient so far, as an array that can be added to in place.
const Tensor& BackwardPass::own_gradient(Task& task, DType dtype) {
  if (!task.gradient.defined()) {
    task.gradient = zeros_for(*task.node, dtype);
  } else if (task.gradient.dtype() != dtype) {
    task.gradient = task.gradient.to(dtype);
  } else if (!task.owns_gradient) {
    task.gradient = task.gradient.clone();
  }
  task.owns_gradient = true;
  return task.gradient;
}

void BackwardPass::add_to_view(Task& task, const Tensor& gradient, const ViewOf& view_of,
                               const LeafSink& sink) {
  const Node& node = *task.node;
  const Tensor piece = gradient.to(node.device);
  ++task.contributions;
  if (thread_modes.grad) {
    task.view_gradients.emplace_back(piece, view_of);
    return;
  }
  // With two contributions, 16 bits suffice: their one sum is rounded once either way. What goes into a
  // leaf's gradient is not rounded at all.
  const bool is_wide = task.uses > 2 || (sink.add && node.kind == Node::Kind::Leaf);
  const DType dtype = is_wide ? kernels::compute_dtype(node.dtype) : node.dtype;
  const bool is_first = !task.gradient.defined();
  const Tensor view = view_of(own_gradient(task, dtype));
  is_first ? copy_into(view, piece) : map_into<formula::Add>("add", view, {view, piece}, dtype);
}

/// Once nothing more will flow into a node: gives its gradient its final form. The gradients of its views
/// become one op, so that T of them cost one array and not T.
void BackwardPass::complete(Task& task) {
  const Node& node = *task.node;
  if (!task.view_gradients.empty()) {
    const DType dtype = kernels::compute_dtype(node.dtype);
    const Tensor whole = zeros_for(node, dtype);
    std::vector<TensorOrScalar> pieces;
    std::vector<ViewOf> views;
    for (auto& [piece, view_of] : std::exchange(task.view_gradients, {})) {
      const Tensor view = view_of(whole);
      map_into<formula::Add>("add", view, {view, piece}, dtype);
      pieces.emplace_back(piece);
      views.push_back(std::move(view_of));
    }
    if (should_record("slice", whole, pieces)) {
      attach("slice", whole, pieces, {}, [views = std::move(views)](GradContext& ctx) {
        for (int i = 0; i < std::ssize(views); ++i) {
          if (ctx.needs(i)) ctx.give(i, views[i](ctx.grad()));
        }
      });
    }
    deliver(task, whole, {});
  }
  if (task.gradient.defined()) task.gradient = task.gradient.to(node.dtype);
}

/// After an op has run: each leaf whose last use that was is complete.
void BackwardPass::finish_leaves(const Task& task, const LeafSink& sink) {
  for (const int edge :
       std::span(edges_).subspan(task.first_edge, static_cast<OpNode*>(task.node)->inputs.size())) {
    if (edge < 0) continue;
    Task& input = tasks_[edge];
    if (--input.pending_uses > 0 || input.node->kind != Node::Kind::Leaf) continue;
    // What its slices have collected. Its other gradients went straight to the sink.
    if (input.gradient.defined()) deliver(input, std::exchange(input.gradient, {}), sink);
    if (sink.finish) sink.finish(*static_cast<Leaf*>(input.node));
  }
}

void BackwardPass::run_op(Task& task, const LeafSink& sink) {
  auto& node = *static_cast<OpNode*>(task.node);
  // Taken out of the task, so that they are freed as soon as the op is done.
  const std::vector<Tensor> several = std::move(task.output_gradients);
  const Tensor one = task.target ? task.gradient : std::move(task.gradient);
  if (!one.defined() && several.empty()) return;
  if (detecting_anomalies && one.defined()) check_incoming(node, one);
  if (node.output_index >= 0) {
    std::vector<Tensor>& siblings = tasks_[edges_[task.first_edge]].output_gradients;
    siblings.resize(std::max<size_t>(siblings.size(), node.output_index + 1));
    // A saved result that a higher derivative goes through has a second such node.
    Tensor& sum = siblings[node.output_index];
    sum = sum.defined() ? sum + one : one;
    return;
  }
  const kernels::Span span(kernels::SpanKind::Backward, node.name);
  const ModeGuard modes({.grad = thread_modes.grad, .internal = true, .tf32 = node.tf32});
  Context context(*this, task, several.empty() ? std::span(&one, 1) : several, sink);
  node.backward(context);
}

void BackwardPass::run(const Tensor& seed, const Tensor& loss_scale, bool retain_graph,
                       const LeafSink& sink) {
  loss_scale_ = loss_scale;
  deliver(tasks_.back(), seed, sink);
  for (size_t i = tasks_.size(); i-- > 0;) {
    Task& task = tasks_[i];
    complete(task);
    if (task.needed_inputs == 0) continue;
    run_op(task, sink);
    auto& node = *static_cast<OpNode*>(task.node);
    if (!retain_graph) node.release_saved();
    if (node.checkpoint) {  // a retained graph must not keep what was recomputed either
      node.drop_saved();
      node.due = false;
    }
    if (sink.add) finish_leaves(task, sink);
  }
}

}  // namespace lockstep::detail
