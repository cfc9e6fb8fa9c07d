#include <lockstep/core/autograd/engine.h>
#include <lockstep/core/autograd/leaf.h>
#include <lockstep/core/autograd/replay_hooks.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/core/tensor/map.h>

namespace lockstep {

using namespace detail;

bool is_grad_enabled() { return thread_modes.grad; }
NoGrad::NoGrad() : previous_(std::exchange(thread_modes.grad, false)) {}
NoGrad::~NoGrad() { thread_modes.grad = previous_; }

bool Tensor::requires_grad() const {
  Leaf* leaf = leaf_of(*this);
  if (leaf == nullptr) return impl().node != nullptr;
  note_leaf(*leaf, LeafUse::Trainable);
  return leaf->trainable();
}

Tensor Tensor::requires_grad_(bool requires_grad) const {
  if (Leaf* leaf = leaf_of(*this)) {
    note_leaf(*leaf, LeafUse::Trainable);
    leaf->requires_grad = requires_grad;
    leaf->frozen = leaf->frozen && !requires_grad;
    if (!requires_grad) leaf->clear_grad();
  } else if (impl().node) {
    if (!requires_grad)
      fail("requires_grad_: this tensor was computed from one that requires a gradient; use detach()");
  } else if (requires_grad) {
    check_floating("requires_grad_", *this);
    impl().node = std::make_shared<Leaf>(*this);
    note_leaf(*leaf_of(*this), LeafUse::Created);
    impl().base = {};  // a leaf is the base of its own views
  }
  return *this;
}

std::string Tensor::name() const {
  const Leaf* leaf = leaf_of(*this);
  return leaf != nullptr ? leaf->name : std::string();
}

void Tensor::backward() const { backward({}); }
void Tensor::backward(const BackwardOptions& options) const { run_backward(*this, options, nullptr); }

Tensor Tensor::grad() const {
  Leaf* leaf = leaf_of(*this);
  if (leaf != nullptr) note_leaf(*leaf, LeafUse::Gradient);
  if (leaf == nullptr && impl().node)
    fail("grad: only leaves keep a gradient, and this tensor was computed; use grad(output, input)");
  if (leaf == nullptr || !leaf->has_grad()) return {};
  if (leaf->gradient.is_partial()) {
    fail(
        "grad: the gradient of ", leaf->describe("this tensor"),
        " has been reduced with shard_optimizer, so each rank has only its share of it. For the norm of all ",
        "gradients, use the result of step() or clip_grad_norm_(). For this rank's own gradient, use ",
        "grad(loss, parameter).detach(), and all_reduce that for the mean; or turn shard_optimizer off");
  }
  const Tensor& sum = leaf->gradient.values();
  const Tensor& divisor = leaf->gradient.divisor();
  if (!divisor.defined()) return sum.detach();
  Tensor mean = map<formula::DivOrZero>("grad", {sum, divisor}, sum.dtype());
  mean.impl().storage->read_only = true;
  return mean;
}

void Tensor::set_grad(const Tensor& gradient) const {
  Leaf* leaf = leaf_of(*this);
  if (!gradient.defined()) {
    if (leaf != nullptr) leaf->zero_grad();
    return;
  }
  if (leaf == nullptr || !leaf->trainable())
    fail("set_grad: the tensor must be a leaf that requires a gradient and is not frozen");
  check_shape("set_grad", "the gradient", gradient, shape());
  const auto modes = plain_modes();
  note_leaf(*leaf, LeafUse::Gradient);
  leaf->gradient.assign(gradient);
}

std::vector<Tensor> grad(const Tensor& output, const std::vector<Tensor>& inputs,
                         const GradOptions& options) {
  return run_grad(output, inputs, options, {});
}

}  // namespace lockstep
