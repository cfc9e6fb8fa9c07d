#include <algorithm>

#include <lockstep/core/autograd.h>
#include <lockstep/core/autograd/node.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/tensor/checks.h>

namespace lockstep {

using namespace detail;

namespace {

using TensorList = std::vector<Tensor>;

/// The node saves the inputs, then the outputs, and then what the forward has computed besides.
struct CustomNode {
  std::string name;
  CustomBackward backward;
  int inputs;
  int outputs;
  std::vector<int> saved;  ///< where in the node's list each of the forward's saved tensors is

  /// Under `create_graph` a saved intermediate, or the result of a kernel, depends on the inputs, but nobody
  /// has said how.
  Tensor with_unknown_gradient(const Tensor& value, const TensorList& sources) const {
    const std::vector<TensorOrScalar> operands(sources.begin(), sources.end());
    const Tensor guarded = value.defined() ? value.detach() : value;
    if (!value.defined() || !thread_modes.grad || !should_record("custom_op", guarded, operands))
      return guarded;
    attach("custom_op", guarded, operands, {}, [op = name](GradContext& /*ctx*/) {
      fail(op,
           ": a second derivative goes through a kernel in its backward, or a tensor that its forward saved; "
           "make that kernel a custom_op too, return that tensor as an output, or detach() it if it is a "
           "constant");
    });
    return guarded;
  }

  BackwardContext context_of(GradContext& ctx) const {
    BackwardContext context{.loss_scale = ctx.loss_scale()};
    for (int i = 0; i < inputs; ++i) {
      context.inputs.push_back(ctx.saved(i));
      context.needs_input_grad.push_back(ctx.needs(i));
    }
    for (int i = 0; i < outputs; ++i) {
      const Tensor output = outputs == 1 ? ctx.saved(inputs) : ctx.saved_result(inputs + i, i);
      const Tensor g = ctx.grad(i);
      context.outputs.push_back(output);
      context.grad_outputs.push_back(g.defined()                         ? g.to(format_of(output))
                                     : is_floating_point(output.dtype()) ? zeros_like(output)
                                                                         : Tensor());
    }
    context.output = context.outputs.front();
    context.grad_output = context.grad_outputs.front();
    for (const int i : saved) {
      context.saved_tensors.push_back(i < inputs ? context.inputs[i]
                                      : i < inputs + outputs
                                          ? context.outputs[i - inputs]
                                          : with_unknown_gradient(ctx.saved(i), context.inputs));
    }
    return context;
  }

  void run_backward(GradContext& ctx) const {
    const BackwardContext context = context_of(ctx);
    const uint64_t addresses = addresses_taken_while_recording;
    TensorList gradients = backward(context);
    if (addresses_taken_while_recording != addresses) {
      TensorList sources = context.inputs;
      sources.insert(sources.end(), context.grad_outputs.begin(), context.grad_outputs.end());
      for (Tensor& gradient : gradients) gradient = with_unknown_gradient(gradient, sources);
    }
    if (std::ssize(gradients) != inputs)
      fail(name, ": the backward function returned ", gradients.size(), " gradients for ", inputs, " inputs");
    for (int i = 0; i < inputs; ++i) {
      if (ctx.needs(i) && gradients[i].defined() &&
          !broadcasts_to(ctx.input_shape(i), gradients[i].shape())) {
        fail(name, ": the gradient of input ", i, " has shape ", gradients[i].shape(), ", but ",
             ctx.input_shape(i), " is needed");
      }
    }
    for (int i = 0; i < inputs; ++i) {
      if (gradients[i].defined()) ctx.give(i, gradients[i]);
    }
  }
};

}  // namespace

TensorList detail::run_custom_op(const std::string& name, const TensorList& inputs,
                                 const CustomForward& forward, CustomBackward backward) {
  if (!forward || !backward) fail(name, ": a custom op needs both a forward and a backward function");
  ForwardContext context;
  TensorList results;
  {
    const NoGrad no_grad;
    results = forward(inputs, context);
  }
  if (results.empty() || !std::ranges::all_of(results, &Tensor::defined))
    fail(name, ": the forward function returned ", results.empty() ? "nothing" : "an undefined tensor");
  TensorList outputs;  // new handles, even for an input
  for (const Tensor& result : results) outputs.push_back(make_view(result, result.shape(), result.strides()));
  const std::vector<TensorOrScalar> operands(inputs.begin(), inputs.end());
  bool records = false;
  for (const Tensor& output : outputs) records = should_record(name.c_str(), output, operands) || records;
  if (!records) return outputs;

  const auto node = std::make_shared<CustomNode>(CustomNode{
      name, std::move(backward), static_cast<int>(inputs.size()), static_cast<int>(outputs.size()), {}});
  TensorList known = inputs;
  known.insert(known.end(), results.begin(), results.end());
  std::vector<Saved> saved(inputs.begin(), inputs.end());
  for (const Tensor& output : outputs) saved.emplace_back(outputs.size() == 1 ? output : output.detach());
  for (const Tensor& tensor : context.saved_tensors) {
    const auto same = std::ranges::find_if(known, [&](const Tensor& each) { return each.is_same(tensor); });
    node->saved.push_back(static_cast<int>(same != known.end() ? same - known.begin() : std::ssize(saved)));
    if (same == known.end()) saved.emplace_back(tensor.defined() ? tensor.detach() : tensor);
  }
  const auto run = [node](GradContext& ctx) { node->run_backward(ctx); };
  if (outputs.size() == 1) {
    attach(node->name.c_str(), outputs.front(), operands, saved, run);
  } else {
    attach_outputs(node->name.c_str(), outputs, operands, saved, run);
  }
  return outputs;
}

Tensor custom_op(const std::string& name, const TensorList& inputs,
                 const std::function<Tensor(const TensorList& inputs)>& forward, CustomBackward backward) {
  const CustomForward single = [&](const TensorList& given, ForwardContext& /*context*/) {
    return TensorList{forward(given)};
  };
  return run_custom_op(name, inputs, forward ? single : nullptr, std::move(backward)).front();
}

}  // namespace lockstep
