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

Tensor custom_op(const std::string& name, const std::vector<Tensor>& inputs,
                 const std::function<Tensor(const std::vector<Tensor>& inputs)>& forward,
                 std::function<std::vector<Tensor>(const BackwardContext& context)> backward) {
  if (!forward || !backward) fail(name, ": a custom op needs both a forward and a backward function");
  Tensor output;
  {
    const NoGrad no_grad;
    output = forward(inputs);
  }
  if (!output.defined()) fail(name, ": the forward function returned an undefined tensor");
  output = make_view(output, output.shape(), output.strides());  // a new handle, even if it is an input
  const std::vector<TensorOrScalar> operands(inputs.begin(), inputs.end());
  if (!should_record(name.c_str(), output, operands)) return output;

  std::vector<Saved> saved(inputs.begin(), inputs.end());
  saved.emplace_back(output);
  const auto owned_name = std::make_shared<const std::string>(name);
  const int count = static_cast<int>(inputs.size());
  attach(owned_name->c_str(), output, operands, saved,
         [owned_name, count, backward = std::move(backward)](GradContext& ctx) {
           const Tensor result = ctx.saved(count);
           BackwardContext context{.grad_output = ctx.grad().to(format_of(result)),
                                   .output = result,
                                   .loss_scale = ctx.loss_scale()};
           for (int i = 0; i < count; ++i) {
             context.inputs.push_back(ctx.saved(i));
             context.needs_input_grad.push_back(ctx.needs(i));
           }
           const std::vector<Tensor> gradients = backward(context);
           if (std::ssize(gradients) != count)
             fail(*owned_name, ": the backward function returned ", gradients.size(), " gradients for ",
                  count, " inputs");
           for (int i = 0; i < count; ++i) {
             if (ctx.needs(i) && gradients[i].defined() &&
                 !broadcasts_to(ctx.input_shape(i), gradients[i].shape())) {
               fail(*owned_name, ": the gradient of input ", i, " has shape ", gradients[i].shape(), ", but ",
                    ctx.input_shape(i), " is needed");
             }
           }
           for (int i = 0; i < count; ++i) {
             if (gradients[i].defined()) ctx.give(i, gradients[i]);
           }
         });
  return output;
}

}  // namespace lockstep
