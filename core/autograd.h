#pragma once

#include <functional>

#include <lockstep/core/tensor.h>

namespace lockstep {

/// Whether this thread records ops for differentiation.
bool is_grad_enabled();

/// Stops that recording until the end of the scope.
class [[nodiscard]] NoGrad {
 public:
  [[nodiscard]] NoGrad();
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;
  ~NoGrad();

 private:
  bool previous_;
};

struct GradOptions {
  /// The gradient with respect to the output; needed unless that has one element.
  Tensor grad_output = {};
  /// Keeps the graph for another pass. `create_graph` implies it.
  bool retain_graph = false;
  /// Makes the result differentiable. Without it, differentiating through the result is an error
  /// rather than a silent zero; `detach()` the result to use it as a constant.
  bool create_graph = false;
  /// An input that the output does not depend on gets an undefined tensor instead of an error.
  bool allow_unused = false;
};

/// The gradient of `output` with respect to each input, in that input's dtype. `Tensor::grad()` is untouched.
std::vector<Tensor> grad(const Tensor& output, const std::vector<Tensor>& inputs,
                         const GradOptions& options = {});
inline Tensor grad(const Tensor& output, const Tensor& input, const GradOptions& options = {}) {
  return grad(output, std::vector{input}, options)[0];
}

/// What the gradient of a `custom_op` works from.
struct BackwardContext {
  Tensor grad_output = {};
  std::vector<Tensor> inputs = {};
  Tensor output = {};
  std::vector<bool> needs_input_grad = {};
  /// What `grad_output` is the true gradient times, as an f32 scalar: 1 unless the pass is a `GradScaler`'s.
  /// The results must keep that factor, which a backward that is linear in `grad_output` does without looking
  /// here.
  Tensor loss_scale = {};
  /// For an op with several outputs, instead of the single ones. An output that nothing used has a gradient
  /// of zeros, or if it is not floating-point an undefined one.
  std::vector<Tensor> grad_outputs = {};
  std::vector<Tensor> outputs = {};
  /// What its forward has saved.
  std::vector<Tensor> saved_tensors = {};
};

/// What the forward of a `custom_op` can leave for its backward.
struct ForwardContext {
  /// Intermediate results, which are checked, freed and recomputed as any op's are. A second derivative
  /// through one is an error: return it as an output instead.
  void save_for_backward(const std::vector<Tensor>& tensors) { saved_tensors = tensors; }

  std::vector<Tensor> saved_tensors = {};
};

/// An op with its own gradient. `forward` runs at once, unrecorded. `backward` returns one gradient per
/// input (undefined for none); written in ordinary ops on the context's tensors, it can be
/// differentiated again.
Tensor custom_op(const std::string& name, const std::vector<Tensor>& inputs,
                 const std::function<Tensor(const std::vector<Tensor>& inputs)>& forward,
                 std::function<std::vector<Tensor>(const BackwardContext& context)> backward);

namespace detail {
using CustomForward = std::function<std::vector<Tensor>(const std::vector<Tensor>&, ForwardContext&)>;
using CustomBackward = std::function<std::vector<Tensor>(const BackwardContext&)>;
std::vector<Tensor> run_custom_op(const std::string& name, const std::vector<Tensor>& inputs,
                                  const CustomForward& forward, CustomBackward backward);
}  // namespace detail

/// The same with any number of outputs, from `forward(inputs, context)`.
template <class Forward>
  requires(!std::is_invocable_v<Forward&, const std::vector<Tensor>&> &&
           std::is_invocable_v<Forward&, const std::vector<Tensor>&, ForwardContext&>)
std::vector<Tensor> custom_op(const std::string& name, const std::vector<Tensor>& inputs, Forward forward,
                              detail::CustomBackward backward) {
  return detail::run_custom_op(name, inputs, std::ref(forward), std::move(backward));
}

}  // namespace lockstep
