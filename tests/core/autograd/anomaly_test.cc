#include <thread>

#include "support/support.h"

namespace lockstep::test {
namespace {

TEST(DetectAnomaly, NamesTheFirstForwardOpThatProducesNanOrInfinity) {
  const DetectAnomaly detect;
  EXPECT_TRUE(throws([] { exp(log(vec({1, -1})) * 2); }, {"log produced NaN", "f32 [2]"}));
  EXPECT_TRUE(throws([] { vec({300}, F16) * 300; }, {"mul produced infinity", "f16 [1], 300"}));
  EXPECT_TRUE(throws([] { vec({1e5}).to(F16); }, {"to produced infinity"}));
  EXPECT_TRUE(throws([] { vec({0}).div_(0); }, {"div_ produced NaN"}));
  EXPECT_TRUE(throws([] { vec({kInf}) * 0; }, {"mul produced NaN", "that holds infinity"}));
}

TEST(DetectAnomaly, NamesTheParameterThatAlreadyHeldNan) {
  nn::Sequential model(nn::Linear(2, 2), nn::Linear(2, 1));
  model.to(device());
  model.state_dict().at("1.weight").fill_(kNan);
  const DetectAnomaly detect;
  for (const DType precision : {F32, BF16}) {
    const amp::Autocast autocast(precision);
    EXPECT_TRUE(
        throws([&] { model(sample({3, 2}, F32)); }, {"1.weight", "that holds NaN", "outside this scope"}));
  }
}

TEST(DetectAnomaly, NamesTheBackwardThatProducesNanFromAFiniteForward) {
  const Tensor x = leaf({0, 4});
  const DetectAnomaly detect;
  EXPECT_TRUE(
      throws([&] { (sqrt(x) * 0).sum().backward(); }, {"the backward of sqrt of f32 [2] produced NaN"}));
  EXPECT_TRUE(throws([&] { grad(sqrt(x).sum(), x, {.create_graph = true}); }, {"sqrt", "infinity"}));
}

TEST(DetectAnomaly, SeesAWeightGradientThatAProductWouldWriteDirectly) {
  nn::Linear layer(1, 1, {.bias = false});
  layer.to(device());
  nn::init::constant_(layer.weight, 1e-30);
  const DetectAnomaly detect;
  const Tensor loss = layer(vec({1e30}).view({1, 1})).sum() * 1e30;
  EXPECT_TRUE(throws([&] { loss.backward(); }, {"the backward of linear of weight", "infinity", "input 1"}));
}

TEST(DetectAnomaly, SaysThatAnOverflowOfScaledGradientsIsRoutine) {
  const Tensor x = leaf({1});
  amp::GradScaler scaler;
  const DetectAnomaly detect;
  EXPECT_TRUE(throws([&] { scaler.backward(x.to(F16).to(F32).sum()); }, {"infinity", "f16", "init_scale"}));
}

TEST(DetectAnomaly, LetsMasksOfMinusInfinityThroughAndChangesNoGradient) {
  const Tensor x = sample({3, 3}, F32).requires_grad_();
  const auto gradient = [&] {
    const Tensor hidden = triu(ones({3, 3}, on_device(Bool)), 1);
    const Tensor scores = masked_fill(matmul(x, x), hidden, -kInf) * 0.5;
    const Tensor attended =
        checkpoint([](In q) { return scaled_dot_product_attention(q, q, q, {.is_causal = true}); }, x);
    return grad(square(matmul(softmax(scores, 1), attended)).sum() + scores.logsumexp(1).sum(), x).detach();
  };
  const Tensor expected = gradient();
  const DetectAnomaly detect;
  EXPECT_TRUE(matches(gradient(), expected));
}

TEST(DetectAnomaly, HoldsForItsScopeAndItsThreadOnly) {
  const auto make_nan = [] { return log(vec({-1})); };
  {
    const DetectAnomaly detect;
    std::thread([&] { EXPECT_TRUE(near(make_nan(), {kNan})); }).join();
    {
      const DetectAnomaly pause(false);
      EXPECT_TRUE(near(make_nan(), {kNan}));
    }
    EXPECT_TRUE(throws(make_nan));
  }
  EXPECT_TRUE(near(make_nan(), {kNan}));
}

TEST(DetectAnomaly, SeesIntoAGraphThatWouldReplay) {
  CudaGraph graph(device(), [](const Tensors& inputs) { return Tensors{sqrt(inputs[0])}; });
  for (int i = 0; i < 3; ++i) graph({vec({1})});
  const DetectAnomaly detect;
  EXPECT_TRUE(throws([&] { graph({vec({-1})}); }, {"sqrt produced NaN"}));
}

}  // namespace
}  // namespace lockstep::test
