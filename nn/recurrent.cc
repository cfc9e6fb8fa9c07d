// The input's products are made for all steps at once, so a step has one product and a few elementwise ops.

#include <cmath>

#include <lockstep/core/activations.h>
#include <lockstep/core/creation.h>
#include <lockstep/core/elementwise.h>
#include <lockstep/core/joining.h>
#include <lockstep/core/matmul.h>
#include <lockstep/core/ops/indexing.h>
#include <lockstep/core/random.h>
#include <lockstep/core/tensor/checks.h>
#include <lockstep/kernels/math/element.h>
#include <lockstep/nn/init.h>
#include <lockstep/nn/recurrent.h>

namespace lockstep::nn {
namespace {

/// [L, N, 1]: whether each step is within its sequence. The lookup refuses a length that is out of range.
Tensor valid_steps(const char* op, const Tensor& lengths, int64_t steps, Device device) {
  const Tensor numbers = arange(0, steps + 1, 1, {.device = device});
  return numbers.slice(0, 0, steps).view({steps, 1, 1}) <
         detail::gather(op, numbers, 0, lengths.to(device)).unsqueeze(1);
}

}  // namespace

RNNBase::RNNBase(bool is_lstm, int64_t input_size, int64_t hidden_size, const RNNOptions& options)
    : is_lstm_(is_lstm), input_size_(input_size), hidden_size_(hidden_size), options_(options) {
  if (input_size < 1 || hidden_size < 1 || options.num_layers < 1) {
    detail::fail(name(), ": input_size, hidden_size and num_layers must be positive, got ", input_size, ", ",
                 hidden_size, " and ", options.num_layers);
  }
  detail::check_sizes(name(), {options.num_layers, 8, hidden_size, std::max(input_size, hidden_size)});
  detail::check_probability(name(), "dropout", options.dropout);
  const int64_t gates = (is_lstm ? 4 : 3) * hidden_size;
  const int64_t directions = options.bidirectional ? 2 : 1;
  const double bound = 1 / std::sqrt(static_cast<double>(hidden_size));
  for (int64_t i = 0; i < options.num_layers * directions; ++i) {
    const auto add = [&](const char* kind, const Shape& shape) {
      const bool exists = shape.size() == 2 || options.bias;
      return &parameter(detail::concat(kind, "_l", i / directions, i % directions == 1 ? "_reverse" : ""),
                        exists ? init::uniform_(empty(shape), -bound, bound) : Tensor());
    };
    weights_.push_back({add("weight_ih", {gates, i < directions ? input_size : directions * hidden_size}),
                        add("weight_hh", {gates, hidden_size}), add("bias_ih", gates),
                        add("bias_hh", gates)});
  }
}

void RNNBase::check(const Tensor& x, const RNNInputs& inputs) const {
  const bool has_batch = x.dim() == 3;
  const int time = has_batch && options_.batch_first ? 1 : 0;
  if ((!has_batch && x.dim() != 2) || x.size(-1) != input_size_ || x.size(time) == 0) {
    detail::fail(name(), ": the input must be ", options_.batch_first ? "[N, L, " : "[L, N, ", input_size_,
                 "] or [L, ", input_size_, "], with at least one step, got ", x.shape());
  }
  detail::check_same_device(name(), *weights_.front().input, x);
  const Shape batch = has_batch ? Shape{x.size(1 - time)} : Shape{};
  const Shape state = detail::join(detail::join(std::ssize(weights_), batch), hidden_size_);
  if (inputs.c_0.defined() && !is_lstm_) detail::fail("GRU: c_0 is an LSTM's");
  detail::check_shape(name(), "h_0", inputs.h_0, state);
  detail::check_shape(name(), "c_0", inputs.c_0, state);
  detail::check_shape(name(), "lengths", inputs.lengths, has_batch ? batch : Shape{1});
}

/// x is [L, N, features]. `state` has the first h and c, and gets the rest.
LSTMResult RNNBase::run_direction(const Weights& weights, bool reverse, const Tensor& x, const Tensor& valid,
                                  LSTMResult state) const {
  const std::vector<Tensor> given = linear(x, *weights.input, *weights.input_bias).unbind(0);
  std::vector<Tensor> outputs(given.size());
  Tensor& h = state.h_n;
  Tensor& c = state.c_n;
  for (int64_t i = 0; i < std::ssize(given); ++i) {
    const int64_t t = reverse ? std::ssize(given) - 1 - i : i;
    const auto advance = [&](Tensor& value, const Tensor& next) {
      value = valid.defined() ? where(valid[t], next, value) : next;
    };
    const Tensor carried = linear(h, *weights.hidden, *weights.hidden_bias);
    if (is_lstm_) {
      const std::vector<Tensor> gates = (given[t] + carried).chunk(4, 1);  // input, forget, cell, output
      advance(c, sigmoid(gates[1]) * c + sigmoid(gates[0]) * tanh(gates[2]));
      advance(h, sigmoid(gates[3]) * tanh(c));
    } else {
      const std::vector<Tensor> of_x =
          given[t].split(2 * hidden_size_, 1);  // reset and update, then the candidate
      const std::vector<Tensor> of_h = carried.split(2 * hidden_size_, 1);
      const std::vector<Tensor> gates = sigmoid(of_x[0] + of_h[0]).chunk(2, 1);
      const Tensor candidate = tanh(of_x[1] + gates[0] * of_h[1]);
      advance(h, candidate + gates[1] * (h - candidate));
    }
    outputs[t] = h;
  }
  state.output = valid.defined() ? where(valid, stack(outputs), 0) : stack(outputs);
  return state;
}

LSTMResult RNNBase::run(const Tensor& x, const RNNInputs& inputs) const {
  check(x, inputs);
  const bool has_batch = x.dim() == 3;
  Tensor sequence = !has_batch ? x.unsqueeze(1) : options_.batch_first ? x.transpose(0, 1) : x;
  const Tensor valid =
      inputs.lengths.defined() ? valid_steps(name(), inputs.lengths, sequence.size(0), x.device()) : Tensor();
  if (valid.defined()) sequence = where(valid, sequence, 0);  // padding may hold anything
  const Tensor none = zeros({sequence.size(1), hidden_size_},
                            {.dtype = weights_.front().input->dtype(), .device = x.device()});
  const size_t directions = options_.bidirectional ? 2 : 1;
  std::vector<Tensor> last_h;
  std::vector<Tensor> last_c;
  for (size_t layer = 0; layer < weights_.size(); layer += directions) {
    if (layer > 0) sequence = dropout(sequence, options_.dropout, is_training());
    std::vector<Tensor> outputs;
    for (size_t i = layer; i < layer + directions; ++i) {
      const auto first = [&](const Tensor& given) {
        return given.defined() ? given[static_cast<int64_t>(i)].reshape(none.shape()) : none;
      };
      const LSTMResult result =
          run_direction(weights_[i], i > layer, sequence, valid, {{}, first(inputs.h_0), first(inputs.c_0)});
      outputs.push_back(result.output);
      last_h.push_back(result.h_n);
      last_c.push_back(result.c_n);
    }
    sequence = directions == 1 ? outputs.front() : cat(outputs, 2);
  }
  const auto as_given = [&](const Tensor& batched) { return has_batch ? batched : batched.squeeze(1); };
  const Tensor output = has_batch && options_.batch_first ? sequence.transpose(0, 1) : as_given(sequence);
  return {hooked(x, output), as_given(stack(last_h)), is_lstm_ ? as_given(stack(last_c)) : Tensor()};
}

GRUResult GRU::operator()(const Tensor& x, const RNNInputs& inputs) const {
  const LSTMResult result = run(x, inputs);
  return {result.output, result.h_n};
}

}  // namespace lockstep::nn
