#include <algorithm>
#include <cmath>

#include <lockstep/core/autograd/backward_pass.h>
#include <lockstep/core/autograd/engine.h>
#include <lockstep/core/autograd/gradient_writer.h>
#include <lockstep/core/autograd/replay_hooks.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/recompute/call_observer.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/math/element.h>

namespace lockstep::detail {
namespace {

Tensor make_seed(const char* op, const Tensor& root, const Tensor& given, const Tensor& factor) {
  if (given.defined()) {
    check_shape(op, "the output's gradient", given, root.shape());
    check_same_device(op, root, given);
    return factor.defined() ? given.to(kernels::compute_dtype(root.dtype())) * factor
                            : safe_from_accumulation(given);
  }
  if (root.numel() != 1)
    fail(op, ": the tensor has shape ", root.shape(),
         "; reduce it to one element, or give its gradient in the options");
  // A copy, since the scale changes in place and a graph may save its seed.
  return factor.defined() ? factor.clone().view(root.shape()) : ones_like(root);
}

Tensor make_weight(const TensorOrScalar& weight, Device device) {
  if (!weight.defined()) return {};
  if (weight.is_scalar()) {
    if (!std::isfinite(weight.real()) || weight.real() < 0)
      fail("backward: the weight must be finite and not negative, got ", weight.real());
    return full({}, weight, {.dtype = DType::F64, .device = device});
  }
  if (weight.tensor().numel() != 1)
    fail("backward: the weight must have one element, got shape ", weight.tensor().shape());
  return weight.tensor().detach().to(device).to(DType::F64).view({});
}

/// Sorted, for lookup.
std::vector<const Node*> nodes_of(const std::vector<Tensor>& tensors) {
  std::vector<const Node*> nodes;
  nodes.reserve(tensors.size());
  for (const Tensor& tensor : tensors) nodes.push_back(tensor.impl().node.get());
  std::ranges::sort(nodes);
  return nodes;
}

}  // namespace

void run_backward(const Tensor& root, const BackwardOptions& options, const std::shared_ptr<LossScale>& scale,
                  Reducer* reducer) {
  if (current_observer != nullptr)
    fail("backward: within a checkpointed function it would add its gradients twice; use grad()");
  const auto modes = plain_modes();
  for (const Tensor& input : options.inputs) {
    if (leaf_of(input) == nullptr) {
      fail("backward: the inputs must be leaves, such as parameters; the one of shape ", input.shape(),
           " is not. Use grad() for a computed tensor");
    }
  }
  const std::vector<const Node*> wanted = nodes_of(options.inputs);
  BackwardPass pass("backward", root, [&](const Node& node) {
    return node.kind == Node::Kind::Leaf && static_cast<const Leaf&>(node).trainable() &&
           (wanted.empty() || std::ranges::binary_search(wanted, &node));
  });
  if (scale) note_scale(*scale);
  if (scale) scale->move_to(root.device());
  const Tensor seed = make_seed("backward", root, options.gradient, scale ? scale->scale : Tensor());
  const Tensor weight = make_weight(options.weight, root.device());
  const std::vector<Leaf*> targets = pass.target_leaves();
  if (Reducer* own = reducer_of("backward", targets)) reducer = own;
  if (reducer == nullptr && options.sync) reducer = latest_reducer.lock().get();
  if (reducer != nullptr) refuse_ranks_in_capture("backward");

  for (Leaf* leaf : targets) {
    note_leaf(*leaf, LeafUse::Gradient);
    leaf->localize();
  }
  add_weight(targets, weight);
  if (scale) scale->new_backward = true;
  GradientWriter writer(scale, weight);
  BackwardPass::LeafSink sink;
  sink.add = [&](Leaf& leaf, const Tensor& gradient) { writer.add(leaf, gradient); };
  // A GEMM takes its factor from the host, and would not discard NaN for a weight of 0.
  const double factor = !weight.defined() ? 1 : options.weight.is_scalar() ? options.weight.real() : 0;
  if (!scale && factor > 0) {
    sink.deposit = [&](Leaf& leaf, const Depositor& write) {
      writer.flush(leaf);
      write({leaf.grad_buffer(), leaf.has_grad, factor});
      leaf.note_contribution(weight.defined());
    };
  }
  const auto run = [&] {
    try {
      pass.run(seed, options.retain_graph, sink);
    } catch (...) {
      writer.flush();  // the leaves already count on what is waiting
      throw;
    }
    writer.flush();
  };
  if (reducer == nullptr) return run();

  if (options.sync) {
    sink.finish = [&](const Leaf& leaf) {
      writer.flush(leaf);
      reducer->gradient_ready(leaf);
    };
  }
  reducer->begin_backward({targets, options.inputs, weight.defined(), options.sync}, scale);
  try {
    run();
    reducer->end_backward();
  } catch (const std::exception& error) {
    reducer->abandon_backward(error.what());
    throw;
  }
}

std::vector<Tensor> run_grad(const Tensor& root, const std::vector<Tensor>& inputs,
                             const GradOptions& options, const Tensor& factor) {
  const ModeGuard modes({.grad = options.create_graph, .internal = true});
  if (inputs.empty()) fail("grad: there are no inputs to differentiate by");
  const std::vector<const Node*> wanted = nodes_of(inputs);
  BackwardPass pass("grad", root,
                    [&](const Node& node) { return std::ranges::binary_search(wanted, &node); });
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].requires_grad())
      fail("grad: input ", i, " does not require a gradient; call requires_grad_() on it before the forward");
    if (!options.allow_unused && !pass.reaches(*inputs[i].impl().node)) {
      fail("grad: the output does not depend on input ", i,
           "; pass {.allow_unused = true} if that is expected");
    }
  }
  pass.run(make_seed("grad", root, options.grad_output, factor),
           options.retain_graph || options.create_graph);

  std::vector<Tensor> results(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Node& node = *inputs[i].impl().node;
    if (!pass.reaches(node)) continue;
    Tensor result = pass.gradient_of(node).defined() ? pass.gradient_of(node) : zeros_like(inputs[i]);
    if (factor.defined())
      result = result.to(kernels::compute_dtype(result.dtype())) / factor.to(result.device());
    if (!options.create_graph) {
      result = result.detach();
      result.impl().node = std::make_shared<Node>(Node::Kind::Barrier, result);
    }
    results[i] = std::move(result);
  }
  return results;
}

}  // namespace lockstep::detail
