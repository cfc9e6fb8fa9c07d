// The loss scale where no optimizer's step sees the gradients, and in a custom op.

#include "support/support.h"

namespace lockstep::test {
namespace {

TEST(GradScaler, AnUpdateByHandBringsTheScaleDownAndUpAgain) {
  const std::function<void(nn::Linear&)> ways_to_clear[] = {[](nn::Linear& model) { model.zero_grad(); },
                                                            [](nn::Linear& model) {
                                                              for (In w : model.parameters()) w.set_grad({});
                                                            },
                                                            [](nn::Linear& model) {
                                                              for (In w : model.parameters())
                                                                w.grad().zero_();
                                                            }};
  for (const auto& clear : ways_to_clear) {
    nn::Linear model(1, 1);
    model.to(device());
    amp::GradScaler scaler({.init_scale = 0x1p22, .growth_interval = 4});
    int overflows = 0;
    const auto train = [&](int steps, double slope) {
      for (int i = 0; i < steps; ++i) {
        const amp::Autocast autocast(F16);
        scaler.backward(model(vec({1})).sum() * slope);
        const bool finite = isfinite(model.weight.grad()).item<bool>();
        overflows += finite ? 0 : 1;
        const NoGrad no_grad;
        for (In w : finite ? model.parameters() : Tensors()) w.sub_(0.01 * w.grad());
        clear(model);
      }
    };
    train(10, 1);
    // Seven halvings reach the first scale within f16. Clearing in place is noticed one backward later.
    EXPECT_EQ(scaler.get_scale(), 0x1p15);
    EXPECT_EQ(overflows, &clear == &ways_to_clear[2] ? 8 : 7);
    train(4, 0x1p-8);
    EXPECT_EQ(scaler.get_scale(), 0x1p16);
  }
}

TEST(GradScaler, ClearingGradientsThatWereSteppedOrNeverAppliedLeavesTheScale) {
  const Tensor w = leaf({1});
  optim::SGD optimizer({w});
  amp::GradScaler scaler({.init_scale = 8, .growth_interval = 1});
  scaler.backward(w.sum());
  optimizer.zero_grad();
  EXPECT_EQ(scaler.get_scale(), 8);
  scaler.backward(kInf * w);
  optimizer.step();
  scaler.backward(leaf({1}).sum());
  optimizer.zero_grad();
  EXPECT_EQ(scaler.get_scale(), 4);
}

TEST(GradScaler, ACustomOpIsToldTheScaleOfItsGradient) {
  const auto clipped = [](In x) {
    return custom_op(
        "clip", {x}, [](const Tensors& in) { return in[0]; },
        [](const BackwardContext& c) { return Tensors{clamp(c.grad_output, -c.loss_scale, c.loss_scale)}; });
  };
  amp::GradScaler scaler;
  const Tensor w = leaf({0, 0});
  const auto loss = [&] { return (clipped(w) * vec({5, 0.5})).sum(); };
  scaler.backward(loss());
  EXPECT_TRUE(equals(w.grad(), {1, 0.5}));
  EXPECT_TRUE(equals(grad(loss(), w), {1, 0.5}));
  EXPECT_TRUE(equals(scaler.grad(loss(), w), {1, 0.5}));
  EXPECT_TRUE(equals(scaler.grad(loss(), w, {.create_graph = true}), {1, 0.5}));
}

}  // namespace
}  // namespace lockstep::test
