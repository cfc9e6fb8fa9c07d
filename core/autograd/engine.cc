// `backward` and `grad`, around the walk in backward_pass.h.
//
// A backward first checks its arguments and its graph, and on several ranks agrees with the others. Only then
// does it change anything, so one that is refused can be corrected and repeated. So can one that throws
// before its first gradient is written. After that, the gradients are marked as spoiled until `zero_grad`.
//
// Scaled values exist only during the walk. With a scale of 1024 the walk starts from 1024 instead of 1,
// which keeps small fp16 gradients from underflowing, and each gradient is divided by 1024 as it is added to
// its leaf.

#include <algorithm>
#include <cmath>
#include <optional>

#include <lockstep/core/autograd/backward_pass.h>
#include <lockstep/core/autograd/engine.h>
#include <lockstep/core/autograd/gradient_writer.h>
#include <lockstep/core/autograd/replay_hooks.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/op_observer.h>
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

/// Plans the walk to the trainable leaves below `root`, or to those of them that are among `inputs`.
BackwardPass plan_backward(const Tensor& root, const std::vector<Tensor>& inputs) {
  if (current_observer != nullptr)
    fail("backward: within a checkpointed function it would add its gradients twice; use grad()");
  for (const Tensor& input : inputs) {
    if (leaf_of(input) == nullptr) {
      fail("backward: the inputs must be leaves, such as parameters; the one of shape ", input.shape(),
           " is not. Use grad() for a computed tensor");
    }
  }
  const std::vector<const Node*> wanted = nodes_of(inputs);
  return {"backward", root, [&](const Node& node) {
            return node.kind == Node::Kind::Leaf && static_cast<const Leaf&>(node).trainable() &&
                   (wanted.empty() || std::ranges::binary_search(wanted, &node));
          }};
}

/// How a kernel that writes straight into a gradient is to apply the backward's weight and loss scale.
struct DepositFactor {
  double number = 1;
  const double* weight = nullptr;  ///< on the GPU, as is the next
  const float* scale = nullptr;
};

/// Nothing if kernels may not write straight into gradients. That is so for a weight of 0 which the host
/// knows, since a product with it would not discard NaN.
std::optional<DepositFactor> deposit_factor(const TensorOrScalar& given, const Tensor& weight,
                                            const Tensor& scale) {
  DepositFactor factor;
  if (given.defined()) {
    const bool is_on_host = given.is_scalar() || given.tensor().device().is_cpu();
    if (!is_on_host && !weight.device().is_cpu()) {
      factor.weight = data<double>(weight);
    } else {
      factor.number = given.is_scalar() ? given.real() : (is_on_host ? given.tensor() : weight).item();
    }
  }
  if (scale.defined() && scale.device().is_cpu()) factor.number /= scale.item();
  if (scale.defined() && !scale.device().is_cpu()) factor.scale = data<float>(scale);
  return factor.number > 0 ? std::optional(factor) : std::nullopt;
}

/// Walks the graph, and adds to the leaves' gradients. It calls `begin` before each change, and at the end.
/// `syncing`, if set, hears of each gradient that is complete.
void accumulate(BackwardPass& pass, const Tensor& seed, const BackwardOptions& options, const Tensor& weight,
                const std::shared_ptr<LossScale>& scale, Reducer* syncing,
                const std::function<void()>& begin) {
  GradientWriter writer(scale, weight);
  BackwardPass::LeafSink sink;
  sink.add = [&](Leaf& leaf, const Tensor& gradient) {
    begin();
    writer.add(leaf, gradient);
  };
  const Tensor loss_scale = scale ? scale->own.scale : Tensor();
  const std::optional<DepositFactor> factor = deposit_factor(options.weight, weight, loss_scale);
  if (factor) {
    sink.deposit = [&](Leaf& leaf, const Depositor& write) {
      if (leaf.format != MemoryFormat::Contiguous) return false;
      if (leaf.device != seed.device() && (factor->weight != nullptr || factor->scale != nullptr))
        return false;
      begin();
      writer.flush(leaf);
      write({leaf.gradient.buffer(), leaf.has_grad(), factor->number, factor->weight, factor->scale});
      leaf.gradient.note_contribution(weight.defined());
      if (scale) leaf.gradient.note_scale(scale);
      return true;
    };
  }
  if (syncing != nullptr) {
    sink.finish = [&](const Leaf& leaf) {
      begin();
      writer.flush(leaf);
      syncing->gradient_ready(leaf);
    };
  }
  try {
    pass.run(seed, loss_scale, options.retain_graph, sink);
  } catch (...) {
    writer.flush();  // the leaves are no longer empty, so what is waiting has to be written
    throw;
  }
  begin();
  writer.flush();
}

/// The leaves that the user updates by hand, and whose gradients the user then clears in place, with
/// `grad().zero_()`. Neither a step nor `zero_grad` will adjust the loss scale for them, so each backward has
/// to.
std::vector<std::pair<Leaf*, bool>> cleared_in_place(std::span<Leaf* const> targets, const LossScale* scale) {
  std::vector<std::pair<Leaf*, bool>> leaves;  // each with whether it was updated
  for (Leaf* leaf : targets) {
    if (scale != nullptr && leaf->gradient.scale_without_step() == scale && leaf->gradient.is_edited())
      leaves.emplace_back(leaf, leaf->was_written_since_backward());
  }
  return leaves;
}

}  // namespace

void run_backward(const Tensor& root, const BackwardOptions& options, const std::shared_ptr<LossScale>& scale,
                  Reducer* reducer, const ExtraGroup& extra) {
  const auto modes = plain_modes();

  // 1. Check.
  BackwardPass pass = plan_backward(root, options.inputs);
  if (scale) {
    note_scale(*scale);
    scale->move_to(root.device());
    latest_loss_scale = scale;
  }
  const Tensor seed = make_seed("backward", root, options.gradient, scale ? scale->own.scale : Tensor());
  const std::vector<Leaf*> targets = pass.target_leaves();
  for (const Leaf* leaf : targets) leaf->check_not_spoiled("backward");
  const Tensor weight = make_weight(options.weight, root.device());
  BackwardWeight weights(targets, weight, extra);
  const auto updated_by_hand = cleared_in_place(targets, scale.get());

  // 2. Agree with the other ranks on what is going to be reduced.
  if (Reducer* own = reducer_of("backward", targets)) reducer = own;
  if (reducer == nullptr && options.sync) reducer = latest_reducer.lock().get();
  if (reducer != nullptr) {
    refuse_ranks_in_capture("backward");
    reducer->begin_backward({targets, options.inputs, weights, options.sync}, scale);
  }

  // 3. At the first gradient: make the leaves ready to be added to, and count the weight.
  bool has_begun = false;
  const auto begin = [&] {
    if (std::exchange(has_begun, true)) return;
    for (Leaf* leaf : targets) {
      note_leaf(*leaf, LeafUse::Gradient);
      leaf->gradient.take_own_share();
      if (scale) leaf->note_backward();
    }
    // Worked out again, since a custom op may have run a backward of its own meanwhile.
    if (weight.defined()) weights = BackwardWeight(targets, weight, extra);
    weights.apply();
    if (scale) scale->new_backward = true;
  };

  try {
    // 4. Compute. With `sync`, each bucket leaves for the other ranks as soon as it is complete.
    accumulate(pass, seed, options, weight, scale, options.sync ? reducer : nullptr, std::cref(begin));
    if (reducer != nullptr) reducer->end_backward();
  } catch (...) {
    if (has_begun) {
      for (Leaf* leaf : targets) leaf->gradient.spoil();
    }
    if (reducer != nullptr) reducer->abandon_backward(current_error_text());
    throw;
  }
  for (const auto& [leaf, was_updated] : updated_by_hand)
    scale->settle_without_step(leaf->gradient.values(), was_updated);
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
  pass.run(make_seed("grad", root, options.grad_output, factor), factor,
           options.retain_graph || options.create_graph);

  std::vector<Tensor> results(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Node& node = *inputs[i].impl().node;
    if (!pass.reaches(node)) continue;
    Tensor result = pass.gradient_of(node).defined() ? pass.gradient_of(node) : zeros_like(inputs[i]);
    result = result.to(node.format);  // so that `view` works, whatever a kernel preferred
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
