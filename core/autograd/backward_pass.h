#pragma once

#include <lockstep/core/autograd/leaf.h>

namespace lockstep::detail {

/// One differentiation of the graph below a root.
class BackwardPass {
 public:
  /// Where the gradients of leaves go.
  struct LeafSink {
    /// Takes a leaf's gradient, in as many contributions as the leaf has uses.
    std::function<void(Leaf& leaf, const Tensor& gradient)> add;
    /// Optional: the same through `GradContext::deposit`.
    std::function<void(Leaf& leaf, const Depositor& write)> deposit;
    /// Optional: called once per target, after its last contribution.
    std::function<void(const Leaf& leaf)> finish;
  };

  /// Plans to compute only what the targets need. Whatever is wrong with the graph is refused here,
  /// before any gradient has been written.
  BackwardPass(const char* op, const Tensor& root, const std::function<bool(const Node&)>& is_target);

  std::vector<Leaf*> target_leaves() const;

  /// Without a sink, each target's gradient is kept for `gradient_of`.
  void run(const Tensor& seed, bool retain_graph, const LeafSink& sink = {});

  bool reaches(const Node& node) const { return find(&node) >= 0; }
  /// Undefined if nothing flowed there.
  const Tensor& gradient_of(const Node& node) const { return tasks_[find(&node)].gradient; }

 private:
  struct Task {
    Node* node = nullptr;
    bool target = false;
    uint32_t needed_inputs = 0;  ///< an `InputSet`; not 0 if the node has to run
    size_t first_edge = 0;
    int pending_uses = 0;  ///< by ops that have yet to run
    Tensor gradient = {};
    /// It is contiguous and nothing else sees it, so it can be added to in place.
    bool owns_gradient = false;
  };
  class Context;

  int find(const Node* node) const;
  void plan(Task& task);
  void finish_leaves(const Task& task, const LeafSink& sink);
  bool deposit(Task& task, const Tensor& from, const Depositor& write, const LeafSink& sink);
  void deliver(Task& task, const Tensor& gradient, const LeafSink& sink);

  std::shared_ptr<Node> root_;
  const CheckpointedCall* checked_ = nullptr;  ///< the last checkpoint that `plan` met
  std::vector<Task> tasks_;                    ///< inputs before their users
  std::vector<int> edges_;  ///< per input of each op: its task, or -1 if its gradient is not needed
};

}  // namespace lockstep::detail
