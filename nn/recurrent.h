#pragma once

#include <lockstep/nn/module.h>

namespace lockstep::nn {

struct RNNOptions {
  int64_t num_layers = 1;
  bool bias = true;
  bool batch_first = false;
  /// Between layers.
  double dropout = 0;
  bool bidirectional = false;
};

/// What a call can take besides its sequences.
struct RNNInputs {
  /// [layers * directions, N, hidden], or without N for a single sequence. By default zeros. `c_0` is an
  /// LSTM's.
  Tensor h_0 = {};
  Tensor c_0 = {};
  /// [N] integers from 0 to L, in any order, for padded sequences. The output is 0 past a sequence's end, the
  /// last state is that at its end, and the reverse direction starts there.
  Tensor lengths = {};
};

struct LSTMResult {
  Tensor output;
  Tensor h_n;
  Tensor c_n;
};

struct GRUResult {
  Tensor output;
  Tensor h_n;
};

/// What `LSTM` and `GRU` share. The parameters are PyTorch's: "weight_ih_l0", "bias_hh_l1_reverse" and so on.
class RNNBase : public detail::HookedLayer {
 protected:
  RNNBase(bool is_lstm, int64_t input_size, int64_t hidden_size, const RNNOptions& options);
  LSTMResult run(const Tensor& x, const RNNInputs& inputs) const;

 private:
  /// One direction of one layer. They point to the module's entries, so that ties hold.
  struct Weights {
    const Tensor* input;
    const Tensor* hidden;
    const Tensor* input_bias;
    const Tensor* hidden_bias;
  };

  const char* name() const { return is_lstm_ ? "LSTM" : "GRU"; }
  void check(const Tensor& x, const RNNInputs& inputs) const;
  LSTMResult run_direction(const Weights& weights, bool reverse, const Tensor& x, const Tensor& valid,
                           LSTMResult state) const;

  bool is_lstm_;
  int64_t input_size_;
  int64_t hidden_size_;
  RNNOptions options_;
  std::vector<Weights> weights_;
};

/// x is [L, N, input], [N, L, input] with `batch_first`, or [L, input]. The output has directions * hidden
/// features.
class LSTM : public RNNBase {
 public:
  LSTM(int64_t input_size, int64_t hidden_size, const RNNOptions& options = {})
      : RNNBase(true, input_size, hidden_size, options) {}
  LSTMResult operator()(const Tensor& x, const RNNInputs& inputs = {}) const { return run(x, inputs); }
};

class GRU : public RNNBase {
 public:
  GRU(int64_t input_size, int64_t hidden_size, const RNNOptions& options = {})
      : RNNBase(false, input_size, hidden_size, options) {}
  GRUResult operator()(const Tensor& x, const RNNInputs& inputs = {}) const;
};

}  // namespace lockstep::nn
