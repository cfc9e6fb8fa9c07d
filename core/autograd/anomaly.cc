#include <algorithm>
#include <cmath>

#include <lockstep/core/anomaly.h>
#include <lockstep/core/autograd/anomaly.h>
#include <lockstep/core/autograd/leaf.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/kernels/runtime/capture.h>
#include <lockstep/kernels/runtime/fail.h>

namespace lockstep {
namespace detail {
namespace {

enum class Health { Finite, Infinite, NaN };

std::ostream& operator<<(std::ostream& out, Health health) {
  return out << (health == Health::NaN ? "NaN" : "infinity");
}

Health health_of(const TensorOrScalar& value) {
  if (value.is_scalar())
    return std::isnan(value.real())   ? Health::NaN
           : std::isinf(value.real()) ? Health::Infinite
                                      : Health::Finite;
  const Tensor& x = value.tensor();
  if (!x.defined() || !is_floating_point(x.dtype())) return Health::Finite;
  const auto modes = plain_modes();
  if (isfinite(x).all().item<bool>()) return Health::Finite;
  return isnan(x).any().item<bool>() ? Health::NaN : Health::Infinite;
}

/// The name of the parameter that `node` is, or is a cast or a view of.
std::string parameter_name(const Node* node) {
  while (node != nullptr && node->kind == Node::Kind::Op) {
    const auto& op = static_cast<const OpNode&>(*node);
    node = op.keeps_elements ? op.inputs[0].get() : nullptr;
  }
  return node != nullptr && node->kind == Node::Kind::Leaf ? static_cast<const Leaf&>(*node).name : "";
}

std::string describe(const Node* node, DType dtype, const Shape& shape) {
  const std::string name = parameter_name(node);
  return concat(name, name.empty() ? "" : " ", dtype, ' ', shape);
}

std::string describe(const TensorOrScalar& value) {
  if (value.is_scalar()) return concat(value.real());
  const Tensor& x = value.tensor();
  return describe(x.impl().node.get(), x.dtype(), x.shape());
}

/// Such as "linear of f32 [8, 4], fc.weight f32 [2, 4]". A graph knows only the inputs that need gradients.
std::string describe(const OpNode& node) {
  std::string inputs;
  for (const std::shared_ptr<Node>& input : node.inputs) {
    if (input) inputs += (inputs.empty() ? " of " : ", ") + describe(input.get(), input->dtype, input->shape);
  }
  return node.name + inputs;
}

const char* advice_for(DType gradient) {
  return gradient != DType::F16
             ? ""
             : "; under loss scaling an overflow now and then is routine, so look for the cause "
               "with a lower init_scale, or in bf16";
}

}  // namespace

void check_result(const char* op, const Tensor& result, std::span<const TensorOrScalar> inputs) {
  // A view computes nothing, and may be of memory that is yet to be written.
  const auto is_viewed = [&](const TensorOrScalar& input) {
    return input.tensor().defined() && input.tensor().impl().storage == result.impl().storage;
  };
  if (std::ranges::any_of(inputs, is_viewed)) return;
  const Health made = health_of(result);
  if (made == Health::Finite) return;

  std::string listed;
  bool was_given_nan = false;
  for (const TensorOrScalar& input : inputs) {
    if (!input.defined()) continue;
    const Health given = health_of(input);
    if (given != Health::Finite && made == Health::Infinite) return;
    was_given_nan = was_given_nan || given == Health::NaN;
    listed += (listed.empty() ? "" : ", ") + describe(input);
    if (given != Health::Finite && !input.is_scalar()) listed += concat(" that holds ", given);
  }
  fail("DetectAnomaly: ", op, " produced ", made, " in its result ", result.dtype(), ' ', result.shape(),
       " from ", listed,
       was_given_nan ? "; that NaN is from the data, a step, or an op outside this scope" : "");
}

void check_gradient(const OpNode& node, int input, const Tensor& gradient) {
  if (const Health made = health_of(gradient); made != Health::Finite) {
    fail("DetectAnomaly: the backward of ", describe(node), " produced ", made, " in the gradient of input ",
         input, advice_for(gradient.dtype()));
  }
}

void check_incoming(const OpNode& node, const Tensor& gradient) {
  if (const Health found = health_of(gradient); found != Health::Finite) {
    fail("DetectAnomaly: the gradient that flows into the backward of ", describe(node), " holds ", found,
         " once it is summed and stored as ", gradient.dtype(), advice_for(gradient.dtype()));
  }
}

}  // namespace detail

DetectAnomaly::DetectAnomaly(bool enabled) : previous_(detail::detecting_anomalies) {
  if (enabled) kernels::refuse_in_capture("DetectAnomaly");
  detail::detecting_anomalies = enabled;
}

DetectAnomaly::~DetectAnomaly() { detail::detecting_anomalies = previous_; }

}  // namespace lockstep
