#include <algorithm>
#include <array>
#include <memory_resource>
#include <unordered_set>

#include <lockstep/core/autograd/anomaly.h>
#include <lockstep/core/autograd/backward_pass.h>
#include <lockstep/core/autograd/same_elements.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/recompute/checkpointed_call.h>
#include <lockstep/core/tensor/map.h>
#include <lockstep/core/tensor/reduce.h>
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
  if (node.kind != Node::Kind::Op) return false;
  const auto* function = static_cast<const OpNode&>(node).backward.target<void (*)(GradContext&)>();
  return function != nullptr && *function == pass_same_elements;
}

}  // namespace

void pass_same_elements(GradContext& pass) {
  const Tensor& g = pass.grad();
  pass.give(0, g.shape() == pass.input_shape(0) ? g : g.reshape(pass.input_shape(0)));
}

class BackwardPass::Context final : public GradContext {
 public:
  Context(BackwardPass& pass, const Task& task, Tensor gradient, const LeafSink& sink)
      : GradContext(*static_cast<OpNode*>(task.node), std::move(gradient)),
        pass_(pass),
        edges_(&pass.edges_[task.first_edge]),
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

 private:
  BackwardPass& pass_;
  const int* edges_;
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

void BackwardPass::plan(Task& task) {
  if (task.node->kind != Node::Kind::Op) return;
  auto& node = *static_cast<OpNode*>(task.node);
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const int input = node.inputs[i] ? find(node.inputs[i].get()) : -1;
    const bool needed = input >= 0 && (tasks_[input].target || tasks_[input].needed_inputs != 0);
    edges_.push_back(needed ? input : -1);
    if (!needed) continue;
    task.needed_inputs |= 1U << std::min<size_t>(i, 31);
    ++tasks_[input].pending_uses;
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

bool BackwardPass::deposit(Task& task, const Tensor& from, const Depositor& write, const LeafSink& sink) {
  Task* owner = &task;
  while (!owner->target && keeps_elements(*owner->node)) owner = &tasks_[edges_[owner->first_edge]];
  Node& node = *owner->node;
  // A leaf may also have moved since the forward.
  if (thread_modes.grad || node.dtype != kernels::compute_dtype(from.dtype()) || node.device != from.device())
    return false;
  const Shape& shape = task.node->shape;
  const auto write_in_shape = [&](const Deposit& into) {
    if (node.shape == shape) return write(into);
    write({into.buffer.view(shape), into.accumulate, into.factor});
  };
  if (sink.add && node.kind == Node::Kind::Leaf) {
    if (sink.deposit) sink.deposit(static_cast<Leaf&>(node), std::cref(write_in_shape));
    return sink.deposit != nullptr;
  }
  const bool adds = owner->gradient.defined();
  if (adds && !owner->owns_gradient) return false;
  if (!adds) owner->gradient = allocate("backward", node.shape, node.dtype, node.device);
  owner->owns_gradient = true;
  write_in_shape({owner->gradient, adds, 1});
  return true;
}

void BackwardPass::deliver(Task& task, const Tensor& gradient, const LeafSink& sink) {
  const Node& node = *task.node;
  const Tensor summed = sum_to(gradient, node.shape).to(node.device);
  if (sink.add && node.kind == Node::Kind::Leaf) {
    const kernels::Span span(kernels::SpanKind::Op, "accumulate_grad");
    if (task.target) sink.add(*static_cast<Leaf*>(task.node), summed);
  } else if (!task.gradient.defined()) {
    task.gradient = summed.to(node.dtype);
  } else if (thread_modes.grad) {
    task.gradient = task.gradient + summed.to(node.dtype);
  } else {
    const Tensor total =
        task.owns_gradient ? task.gradient : allocate("add", node.shape, node.dtype, node.device);
    map_into<formula::Add>("add", total, {task.gradient, summed}, node.dtype);
    task.gradient = total;
    task.owns_gradient = true;
  }
}

void BackwardPass::finish_leaves(const Task& task, const LeafSink& sink) {
  for (const int input :
       std::span(edges_).subspan(task.first_edge, static_cast<OpNode*>(task.node)->inputs.size())) {
    if (input >= 0 && --tasks_[input].pending_uses == 0 && tasks_[input].node->kind == Node::Kind::Leaf)
      sink.finish(*static_cast<Leaf*>(tasks_[input].node));
  }
}

void BackwardPass::run(const Tensor& seed, bool retain_graph, const LeafSink& sink) {
  deliver(tasks_.back(), seed, sink);
  for (size_t i = tasks_.size(); i-- > 0;) {
    Task& task = tasks_[i];
    if (task.needed_inputs == 0) continue;
    auto& node = *static_cast<OpNode*>(task.node);
    if (task.gradient.defined()) {
      const kernels::Span span(kernels::SpanKind::Backward, node.name);
      if (detecting_anomalies) check_incoming(node, task.gradient);
      Context step(*this, task, task.target ? task.gradient : std::move(task.gradient), sink);
      const ModeGuard modes({.grad = thread_modes.grad, .internal = true, .tf32 = node.tf32});
      node.backward(step);
    }
    if (!retain_graph) node.release_saved();
    if (node.checkpoint) {
      node.drop_saved();
      node.due = false;
    }
    if (sink.finish) finish_leaves(task, sink);
  }
}

}  // namespace lockstep::detail
