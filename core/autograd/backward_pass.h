#pragma once

// The walk through an autograd graph, from a root down to the tensors whose gradients are wanted.
//
// The constructor plans: it collects the nodes, marks those that lie on a path to a target, and checks every
// saved tensor that they will use. So whatever is wrong with the graph is refused before any gradient is
// written. `run` then visits the nodes from the newest to the oldest. A node is newer than its inputs, so by
// its turn its gradient is complete. Nothing recurses, so a graph may be of any depth.

#include <lockstep/core/autograd/leaf.h>

namespace lockstep::detail {

/// One differentiation of the graph below a root.
class BackwardPass {
 public:
  /// Where the gradients of leaves go.
  struct LeafSink {
    /// Takes a leaf's gradient, in one contribution for each use of the leaf. Those of its slices come as
    /// one, last.
    std::function<void(Leaf& leaf, const Tensor& gradient)> add;
    /// Optional: the same through `GradContext::deposit`, unless it returns false.
    std::function<bool(Leaf& leaf, const Depositor& write)> deposit;
    /// Optional: called once per target, after its last contribution.
    std::function<void(const Leaf& leaf)> finish;
  };

  BackwardPass(const char* op, const Tensor& root, const std::function<bool(const Node&)>& is_target);

  std::vector<Leaf*> target_leaves() const;

  /// `seed` includes `loss_scale`, which is optional. Without a sink, each target's gradient is kept for
  /// `gradient_of`.
  void run(const Tensor& seed, const Tensor& loss_scale, bool retain_graph, const LeafSink& sink = {});

  bool reaches(const Node& node) const { return find(&node) >= 0; }
  /// Undefined if nothing flowed there.
  const Tensor& gradient_of(const Node& node) const { return tasks_[find(&node)].gradient; }

 private:
  /// A node, and what this pass knows of it.
  struct Task {
    Node* node = nullptr;
    bool target = false;
    uint32_t needed_inputs = 0;  ///< an `InputSet`; not 0 if the node has to run
    size_t first_edge = 0;       ///< in `edges_`
    int uses = 0;                ///< by ops that have to run
    int pending_uses = 0;        ///< of those, the ones that have not yet
    int contributions = 0;       ///< to `gradient`, so far
    Tensor gradient = {};  ///< what has flowed into it so far; in f32 while more is to come to a 16-bit node
    /// It has no gaps and nothing else sees it, so it can be added to in place.
    bool owns_gradient = false;
    Tensor addend = {};  ///< the last contribution, if the node's op is going to add that itself
    std::vector<Tensor> output_gradients = {};  ///< instead, for an op with several results
    std::vector<std::pair<Tensor, ViewOf>> view_gradients =
        {};  ///< under `create_graph`: not in `gradient` yet
  };
  class Context;

  int find(const Node* node) const;
  void plan(Task& task);
  void run_op(Task& task, const LeafSink& sink);
  void finish_leaves(const Task& task, const LeafSink& sink);
  bool deposit(Task& task, const Tensor& from, const Depositor& write, const LeafSink& sink);
  void deliver(Task& task, const Tensor& gradient, const LeafSink& sink);
  static const Tensor& own_gradient(Task& task, DType dtype);
  static void add_to_view(Task& task, const Tensor& gradient, const ViewOf& view_of, const LeafSink& sink);
  void complete(Task& task);

  Tensor loss_scale_;
  std::shared_ptr<Node> root_;
  const Recomputable* checked_ = nullptr;  ///< the last checkpoint that `plan` met
  std::vector<Task> tasks_;                ///< inputs before their users
  std::vector<int> edges_;  ///< per input of each op: its task, or -1 if its gradient is not needed
};

}  // namespace lockstep::detail
