#include "support/derivatives.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <lockstep/core/autograd.h>
#include <lockstep/core/elementwise.h>

namespace lockstep::test {
namespace {

using testing::AssertionFailure;
using testing::AssertionSuccess;

// Central differences err by about kStep^2 from curvature and 1e-16 / kStep from rounding.
constexpr double kStep = 1e-6;
constexpr double kSlopeTolerance = 1e-6;
constexpr double kSameFormulaTolerance = 1e-10;

struct Layout {
  const char* name;
  Tensor (*copy)(In);
  unsigned inputs = ~0U;  ///< a bit for each that gets it; the others are contiguous
};

constexpr Layout kContiguous{"contiguous", packed};
constexpr Layout kStrided{"strided", strided};
constexpr Layout kTransposed{"column-major", transposed};
constexpr Layout kMisaligned{"misaligned", misaligned};
constexpr Layout kChannelsLast{"channels-last", channels_last};
constexpr Layout kFirstChannelsLast{"channels-last in the first input", channels_last, 1};
constexpr Layout kOthersChannelsLast{"channels-last after the first input", channels_last, ~1U};

/// Adds the channels-last layouts, if they apply to the call.
std::vector<Layout> with_formats(const Call& call, std::vector<Layout> layouts, bool mixtures = true) {
  if (std::ranges::none_of(call.inputs, [](In x) { return x.dim() == 4; })) return layouts;
  layouts.push_back(kChannelsLast);
  if (mixtures) layouts.insert(layouts.end(), {kFirstChannelsLast, kOthersChannelsLast});
  return layouts;
}

/// The seed counts as the last input.
Tensor in_layout(In x, size_t input, Layout layout) {
  return (layout.inputs >> input & 1) != 0 ? layout.copy(x) : packed(x);
}

Tensors leaves(const Tensors& inputs, Layout layout = kContiguous) {
  Tensors result;
  for (In input : inputs) result.push_back(in_layout(input, result.size(), layout).requires_grad_());
  return result;
}

Tensors converted(Tensors tensors, DType dtype) {
  for (Tensor& x : tensors) x = x.to(dtype);
  return tensors;
}

double dot(In a, In b) {
  const Values left = values(a);
  return std::inner_product(left.begin(), left.end(), values(b).begin(), 0.0);
}

/// Zeros stand for the gradients that the output does not have.
Tensors gradients(In output, const Tensors& inputs, In seed, bool create_graph = false) {
  Tensors result(inputs.size());
  if (output.requires_grad()) {
    result = grad(output, inputs, {.grad_output = seed, .create_graph = create_graph, .allow_unused = true});
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!result[i].defined()) result[i] = zeros_like(inputs[i].detach());
  }
  return result;
}

/// The gradient of each input, followed by the output.
Tensors evaluate(const Call& call, const Tensors& inputs, In seed, Layout layout = kContiguous) {
  const Tensors arguments = leaves(inputs, layout);
  const Tensor output = call.function(arguments);
  Tensors result = gradients(output, arguments, in_layout(seed.to(output.dtype()), inputs.size(), layout));
  result.push_back(output);
  return result;
}

std::string describe(size_t result, const Call& call) {
  return result == call.inputs.size() ? "the value" : "the gradient of input " + std::to_string(result);
}

Verdict has_slopes(const std::function<double(const Tensors&)>& function, const Tensors& point,
                   const Tensors& slopes) {
  for (size_t i = 0; i < point.size(); ++i) {
    if (slopes[i].shape() != point[i].shape()) {
      return AssertionFailure() << "input " << i << " has a gradient of shape " << slopes[i].shape();
    }
    const Tensor direction = sample(point[i].shape());
    const auto at = [&](double step) {
      Tensors moved = point;
      moved[i] = point[i] + step * direction;
      return function(moved);
    };
    const double expected = (at(kStep) - at(-kStep)) / (2 * kStep);
    const double actual = dot(slopes[i], direction);
    if (std::abs(actual - expected) <= kSlopeTolerance * (1 + std::abs(expected))) continue;
    return AssertionFailure() << "the slope along input " << i << " " << point[i].shape() << " is " << actual
                              << ", but finite differences give " << expected;
  }
  return AssertionSuccess();
}

/// The gradient is a function of the inputs and of the seed, which counts as a last input here.
Verdict has_second_derivative(const Call& call, In seed, const Tensors& plain_gradients, Layout layout) {
  const size_t count = call.inputs.size();
  Tensors point = call.inputs;
  point.push_back(seed);
  const Tensors variables = leaves(point, layout);
  const Tensors arguments(variables.begin(), variables.end() - 1);
  const Tensors first = gradients(call.function(arguments), arguments, variables.back(), true);

  Tensors probes;
  Tensor projection = zeros({}, on_device(F64));
  for (size_t i = 0; i < count; ++i) {
    if (Verdict verdict = matches(first[i], plain_gradients[i], kSameFormulaTolerance); !verdict) {
      return verdict << ", in " << describe(i, call) << " with create_graph";
    }
    probes.push_back(sample(first[i].shape()));
    projection = projection + (first[i] * probes[i]).sum();
  }
  const auto project = [&](const Tensors& moved) {
    const Tensors results = evaluate(call, Tensors(moved.begin(), moved.end() - 1), moved.back());
    double total = 0;
    for (size_t i = 0; i < count; ++i) total += dot(results[i], probes[i]);
    return total;
  };
  return has_slopes(project, point, gradients(projection, variables, {})) << ", in the second derivative";
}

}  // namespace

Call::Call(const std::function<Tensor(In)>& op, In x)
    : function([op](const Tensors& in) { return op(in[0]); }), inputs{x} {}
Call::Call(const std::function<Tensor(In, In)>& op, In a, In b)
    : function([op](const Tensors& in) { return op(in[0], in[1]); }), inputs{a, b} {}
Call::Call(const std::function<Tensor(In, In, In)>& op, In a, In b, In c)
    : function([op](const Tensors& in) { return op(in[0], in[1], in[2]); }), inputs{a, b, c} {}

Verdict differentiates(const Call& call) {
  const Tensor seed = sample(call.function(call.inputs).shape());
  const Tensors plain = evaluate(call, call.inputs, seed);
  const auto project = [&](const Tensors& moved) { return dot(call.function(moved), seed); };
  if (Verdict verdict = has_slopes(project, call.inputs, plain); !verdict) return verdict;

  for (const Layout layout : with_formats(call, {kStrided, kTransposed})) {
    const Tensors results = evaluate(call, call.inputs, seed, layout);
    for (size_t i = 0; i < results.size(); ++i) {
      if (Verdict verdict = matches(results[i], plain[i], kSameFormulaTolerance); !verdict) {
        return verdict << ", in " << describe(i, call) << " when " << layout.name;
      }
    }
  }
  for (const Layout layout : with_formats(call, {kContiguous, kStrided})) {
    if (Verdict verdict = has_second_derivative(call, seed, plain, layout); !verdict)
      return verdict << " when " << layout.name;
  }
  return AssertionSuccess();
}

Verdict works_in_every_precision(const Call& call) {
  // Rounded to the coarsest type, the inputs are the same numbers in all of them.
  const Tensors inputs = converted(converted(converted(call.inputs, F16), BF16), F64);
  const Tensor seed = positive(call.function(inputs).shape(), BF16);
  const Tensors exact = evaluate(call, inputs, seed);
  for (const DType dtype : {F32, F16, BF16}) {
    for (const Layout layout : with_formats(call, {kContiguous, kStrided, kMisaligned}, /*mixtures=*/false)) {
      const Tensors results = evaluate(call, converted(inputs, dtype), seed, layout);
      for (size_t i = 0; i < results.size(); ++i) {
        if (i < inputs.size() && results[i].dtype() != dtype) {
          return AssertionFailure() << describe(i, call) << " is " << results[i].dtype() << ", not " << dtype;
        }
        // A gradient is often a difference of rounded terms that are larger than itself.
        const double limit = tolerance(dtype) * (i < inputs.size() ? 3 : 1);
        if (Verdict verdict = within(limit, results[i], exact[i]); !verdict) {
          return verdict << ", in " << describe(i, call) << " for " << layout.name << " " << dtype;
        }
      }
    }
  }
  return AssertionSuccess();
}

Verdict behaves(const Call& call) {
  if (Verdict verdict = differentiates(call); !verdict) return verdict;
  return works_in_every_precision(call);
}

}  // namespace lockstep::test
