// LSTM and GRU.

#include "support/reference.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

/// The output, then the states; all flat.
Tensor flat_result(const nn::LSTMResult& result) {
  return cat({result.output.flatten(), result.h_n.flatten(), result.c_n.flatten()});
}
Tensor flat_result(const nn::GRUResult& result) {
  return cat({result.output.flatten(), result.h_n.flatten()});
}

template <class Layer>
void expect_packed_reference(const std::string& name) {
  for (const DType dtype : {F64, F32}) {
    StateDict expected = reference(name, dtype);
    Layer layer(2, 2, {.num_layers = 2, .batch_first = true, .bidirectional = true});
    layer.to(dtype);
    layer.to(device());
    layer.load_state_dict(section(expected, "state."));
    const Tensor x = expected.at("x").requires_grad_();
    const Tensor y = flat_result(layer(x, {expected.at("h_0"), expected["c_0"], expected.at("lengths")}));
    y.backward({.gradient = expected.at("seed")});
    const double limit = reference_tolerance(dtype);
    EXPECT_TRUE(matches(y, expected.at("y"), limit));
    EXPECT_TRUE(matches(x.grad(), expected.at("dx"), limit));
    for (const auto& [path, parameter] : layer.named_parameters())
      EXPECT_TRUE(matches(parameter.grad(), expected.at("grad." + path), limit)) << path;
  }
}

TEST(Recurrent, AnLstmWithLengthsMatchesPyTorchsPackedOne) { expect_packed_reference<nn::LSTM>("lstm"); }
TEST(Recurrent, AGruWithLengthsMatchesPyTorchsPackedOne) { expect_packed_reference<nn::GRU>("gru"); }

TEST(Recurrent, HaveSecondDerivatives) {
  nn::LSTM lstm(2, 3, {.bidirectional = true});
  nn::GRU gru(6, 2, {.bias = false});
  for (nn::Module* layer : std::initializer_list<nn::Module*>{&lstm, &gru}) {
    layer->to(F64);
    layer->to(device());
  }
  const auto op = [&](In x, In h) {
    return flat_result(gru(lstm(x).output, {.h_0 = h, .lengths = vec({2, 0}, I64)}));
  };
  EXPECT_TRUE(differentiates({op, sample({2, 2, 2}), sample({1, 2, 2})}));
}

TEST(Recurrent, TakeOneSequenceAutocastAndAnyPadding) {
  nn::LSTM lstm(2, 3, {.num_layers = 2, .dropout = 0.5});
  lstm.to(device());
  const Tensor x = sample({3, 2}, F32);
  EXPECT_FALSE(identical(lstm(x).output, lstm(x).output));
  lstm.eval();
  const auto [output, h_n, c_n] = lstm(x);
  EXPECT_EQ(c_n.shape(), Shape({2, 3}));
  EXPECT_TRUE(identical(output[-1], h_n[-1]));
  const nn::LSTMResult padded =
      lstm(pad(x, {0, 0, 0, 1}, {.value = kNan}).unsqueeze(1), {.lengths = tensor({3})});
  EXPECT_TRUE(matches(padded.output.squeeze(1), pad(output, {0, 0, 0, 1})));
  padded.output.sum().backward();
  for (In parameter : lstm.parameters()) EXPECT_TRUE(isfinite(parameter.grad()).all().item<bool>());
  const amp::Autocast autocast(BF16);
  EXPECT_TRUE(within(tolerance(BF16), lstm(x).output, output));
}

TEST(Recurrent, RefuseWhatDoesNotFit) {
  nn::GRU gru(2, 3);
  gru.to(device());
  const Tensor x = sample({4, 5, 2}, F32);
  EXPECT_TRUE(throws([&] { gru(sample({4, 5, 3}, F32)); }, {"^GRU", "[4, 5, 3]"}));
  EXPECT_TRUE(throws([&] { gru(x, {.h_0 = x}); }, {"^GRU", "h_0", "[1, 5, 3]"}));
  EXPECT_TRUE(throws([&] { values(gru(x, {.lengths = integers({5}, 5, 6)}).output); }, {"GRU", "5"}));
  EXPECT_TRUE(throws([] { nn::LSTM(2, 0); }, {"^LSTM", "hidden_size"}));
}

}  // namespace
}  // namespace lockstep::test
