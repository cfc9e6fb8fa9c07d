#include <thread>

#include "support/support.h"

namespace lockstep::test {
namespace {

/// The identity, counting the calls of its gradient.
Tensor counted(In x, int& calls) {
  return custom_op(
      "counted", {x}, [](const Tensors& in) { return in[0].clone(); },
      [&calls](const BackwardContext& context) {
        ++calls;
        return Tensors{context.grad_output};
      });
}

TEST(GradContext, AccumulatesIntoLeavesOnly) {
  const Tensor w = leaf({3, 4});
  const Tensor constant = vec({1, 1});
  EXPECT_FALSE(w.grad().defined());
  (w * w * constant).sum().backward();
  EXPECT_TRUE(equals(w.grad(), {6, 8}));
  w.sum().backward();
  EXPECT_TRUE(equals(w.grad(), {7, 9}));
  EXPECT_FALSE(constant.grad().defined());
}

TEST(GradContext, VisitsASharedNodeOnce) {
  const Tensor w = leaf({1});
  int calls = 0;
  Tensor y = counted(w, calls);
  for (int i = 0; i < 40; ++i) y = y + y;
  y.backward();
  EXPECT_TRUE(equals(w.grad(), {0x1p40}));
  EXPECT_EQ(calls, 1);
}

TEST(GradContext, GradientsAliasNeitherEachOtherNorTheSeed) {
  const Tensor a = leaf({1, 2});
  const Tensor b = leaf({1, 2});
  const Tensor seed = vec({3, 4});
  (a + b).backward({.gradient = seed});
  (a + a + a).backward({.gradient = seed});
  EXPECT_TRUE(equals(a.grad(), {12, 16}));
  EXPECT_TRUE(equals(b.grad(), {3, 4}));
  EXPECT_TRUE(equals(seed, {3, 4}));
}

TEST(GradContext, GradientsAreFloatOrDoubleInAnyLayout) {
  for (const DType dtype : kFloatingTypes) {
    for (const int64_t rows : {3, 4001}) {
      const Tensor w = transposed(integers({rows, 5}, 0, 9, dtype)).requires_grad_();
      const Tensor seed = integers({rows, 5}, 0, 9, dtype);
      w.backward({.gradient = seed});
      w.backward({.gradient = strided(seed)});
      EXPECT_TRUE(identical(w.grad(), 2 * seed.to(dtype == F64 ? F64 : F32)));
    }
  }
}

TEST(GradContext, NeedsAGraphAndASeedOfTheRightShape) {
  const Tensor w = leaf({1, 2});
  EXPECT_TRUE(throws([] { vec({1}).backward(); }, {"^backward"}));
  EXPECT_TRUE(throws([&] { (w * 2).backward(); }, {"^backward", "[2]"}));
  EXPECT_TRUE(throws([&] { (w * 2).backward({.gradient = vec({1, 2, 3})}); }, {"^backward", "[2]", "[3]"}));
}

TEST(GradContext, ASecondPassNeedsRetainGraph) {
  const Tensor w = leaf({3});
  const Tensor y = w * w;
  y.backward({.retain_graph = true});
  y.backward();
  EXPECT_TRUE(equals(w.grad(), {12}));
  EXPECT_TRUE(throws([&] { y.backward(); }, {"retain_graph"}));
}

TEST(GradContext, ComputesOnlyWhatTheInputsNeed) {
  const Tensor a = leaf({2});
  const Tensor b = leaf({3});
  int calls = 0;
  (a * counted(b, calls)).backward({.inputs = {a}});
  EXPECT_TRUE(equals(a.grad(), {3}));
  EXPECT_FALSE(b.grad().defined());
  EXPECT_EQ(calls, 0);
}

TEST(GradContext, FreesSavedTensorsWhileTheLossLives) {
  const Tensor w = leaf({1});
  square(w).backward();
  const int64_t before = live_bytes();
  const Tensor loss = tanh(exp(w.expand({10000}))).sum();
  EXPECT_GE(live_bytes(), before + 40000);
  loss.backward();
  EXPECT_LT(live_bytes(), before + 40000);
}

TEST(GradContext, ADroppedGraphLeavesNothingBehind) {
  const Tensor w = leaf({1, 2});
  const auto build = [&] { grad(softmax(tanh(exp(w)), 0).norm(), w, {.create_graph = true}); };
  build();
  const int64_t before = live_bytes();
  build();
  EXPECT_EQ(live_bytes(), before);
}

TEST(GradContext, TwoHundredThousandChainedOpsNeedNoDeepStack) {
  // Views launch no kernel, which keeps the emulator quick. Products save tensors that own their graph.
  const Tensor w = leaf({1});
  const Tensor one = leaf({1});
  const auto chain = [&] {
    Tensor y = w;
    for (int i = 0; i < 100000; ++i) y = device().is_cpu() ? y * one * one : y.unsqueeze(0).squeeze(0);
    return y;
  };
  EXPECT_TRUE(chain().requires_grad());
  chain().backward();
  EXPECT_TRUE(equals(w.grad(), {1}));
}

TEST(Versions, ASavedTensorThatChangedIsRefused) {
  const Tensor w = leaf({1, 2});
  const Tensor x = vec({3, 4});
  const Tensor through_input = (w * x).sum();
  x[0].add_(1);
  EXPECT_TRUE(throws([&] { through_input.backward(); }, {"was changed in place"}));
  const Tensor output = exp(w);
  output.detach().zero_();
  EXPECT_TRUE(throws([&] { output.sum().backward(); }, {"was changed in place"}));
}

TEST(Versions, ATensorThatWasNotSavedMayChange) {
  const Tensor w = leaf({1});
  const Tensor x = vec({3});
  const Tensor y = w + x;
  x.zero_();
  y.backward();
  EXPECT_TRUE(equals(w.grad(), {1}));
}

TEST(Versions, AnOptimizerStepInvalidatesTheGraph) {
  const Tensor w = leaf_with_grad({1}, {1});
  const Tensor y = w * leaf({2});
  optim::SGD({w}).step();
  EXPECT_TRUE(throws([&] { y.backward(); }, {"was changed in place"}));
}

TEST(Grad, ReachesIntermediatesAndLeavesStoredGradientsAlone) {
  const Tensor w = leaf({2});
  const Tensor hidden = 3 * w;
  const Tensors slopes = grad(hidden * hidden, {hidden, w, w});
  EXPECT_TRUE(equals(slopes[0], {12}));
  EXPECT_TRUE(equals(slopes[1], {36}));
  EXPECT_TRUE(equals(slopes[2], {36}));
  EXPECT_TRUE(equals(grad(w, w), {1}));
  EXPECT_FALSE(w.grad().defined());
}

TEST(Grad, AnUnusedInputNeedsAllowUnused) {
  const Tensor w = leaf({2});
  const Tensor unused = leaf({2});
  EXPECT_TRUE(throws([&] { grad(w * w, unused); }, {"^grad", "allow_unused"}));
  EXPECT_FALSE(grad(w * w, unused, {.allow_unused = true}).defined());
  EXPECT_TRUE(throws([&] { grad(w * w, vec({1})); }, {"^grad"}));
}

TEST(Grad, GoesToAnyOrder) {
  const Tensor x = leaf({2});
  Tensor derivative = pow(x, 4);
  for (const double expected : {32, 48, 48, 24}) {
    derivative = grad(derivative, x, {.create_graph = true});
    EXPECT_TRUE(near(derivative, {expected}));
  }
}

TEST(Grad, APenaltyOnALinearCriticHasItsExactGradient) {
  const auto penalise = [](In w) {
    const Tensor x = leaf({5, 6});
    const Tensor penalty = 10 * square(grad((w * x).sum(), x, {.create_graph = true}).norm() - 1);
    penalty.backward();
    return penalty.item();
  };
  const Tensor w = leaf({3, 4});
  EXPECT_EQ(penalise(w), 160);
  EXPECT_TRUE(near(w.grad(), {48, 64}));
  const Tensor flat = leaf({0, 0});
  EXPECT_EQ(penalise(flat), 10);
  EXPECT_TRUE(equals(flat.grad(), {0, 0}));
}

TEST(Grad, APlainResultCannotBeDifferentiatedEvenAsOneTerm) {
  const Tensor w = leaf({3});
  const Tensor slope = grad(w * w, w);
  EXPECT_TRUE(throws([&] { square(slope).backward(); }, {"create_graph"}));
  EXPECT_TRUE(throws([&] { (w + square(slope)).backward(); }, {"create_graph"}));
  EXPECT_TRUE(throws([&] { (w + square(slope)).backward({.inputs = {w}}); }, {"create_graph"}));
  EXPECT_TRUE(throws([&] { grad(w + square(slope), w); }, {"create_graph"}));
  w.set_grad({});
  (w * slope.detach()).backward();
  EXPECT_TRUE(equals(w.grad(), {6}));
}

TEST(GradMode, NoGradNestsAndBelongsToTheThread) {
  const Tensor w = leaf({1});
  {
    const NoGrad outer;
    {
      const NoGrad inner;
    }
    EXPECT_FALSE(is_grad_enabled());
    EXPECT_FALSE((w * 2).requires_grad());
    std::thread([] { EXPECT_TRUE(is_grad_enabled()); }).join();
  }
  EXPECT_TRUE((w * 2).requires_grad());
  EXPECT_FALSE(w.detach().requires_grad());
}

TEST(GradMode, OnlyFloatingPointLeavesCanBeMarked) {
  EXPECT_TRUE(zeros({1}, {.device = device(), .requires_grad = true}).requires_grad());
  EXPECT_FALSE(leaf({1}).requires_grad_(false).requires_grad());
  EXPECT_TRUE(throws([] { leaf({1}, I64); }, {"^requires_grad_", "i64"}));
  EXPECT_TRUE(throws([] { (leaf({1}) * 2).requires_grad_(false); }, {"^requires_grad_"}));
}

TEST(SetGrad, StoresACopyOrClears) {
  const Tensor w = leaf({1, 2});
  const Tensor gradient = vec({3, 4});
  w.set_grad(gradient);
  w.sum().backward();
  EXPECT_TRUE(equals(w.grad(), {4, 5}));
  EXPECT_TRUE(equals(gradient, {3, 4}));
  EXPECT_TRUE(throws([&] { w.set_grad(vec({1, 2, 3})); }, {"^set_grad", "[2]", "[3]"}));
  w.set_grad({});
  EXPECT_FALSE(w.grad().defined());
}

TEST(CustomOp, HasFirstAndSecondDerivativesFromItsOwnRule) {
  const auto scaled_exp = [](In a, In b) {
    return custom_op(
        "scaled_exp", {a, b},
        [](const Tensors& in) {
          EXPECT_FALSE(is_grad_enabled());
          return in[0] * exp(in[1]);
        },
        [](const BackwardContext& c) {
          return Tensors{c.grad_output * exp(c.inputs[1]), c.grad_output * c.output};
        });
  };
  EXPECT_TRUE(near(scaled_exp(vec({2}), vec({1})), {2 * std::exp(1.0)}));
  EXPECT_TRUE(differentiates({scaled_exp, sample({3, 5}), sample({3, 5})}));
}

TEST(CustomOp, MayReturnItsInputAndIsToldWhatIsNeeded) {
  const Tensor w = leaf({2});
  const Tensor reversed = custom_op(
      "reverse", {w, vec({5})}, [](const Tensors& in) { return in[0]; },
      [](const BackwardContext& context) {
        EXPECT_EQ(context.needs_input_grad, std::vector<bool>({true, false}));
        return Tensors{-context.grad_output, Tensor()};
      });
  (3 * reversed + w).backward();
  EXPECT_TRUE(equals(w.grad(), {-2}));
}

TEST(CustomOp, AWrongResultIsAnErrorThatNamesIt) {
  for (const Tensors& result : {Tensors{}, Tensors{vec({1, 2, 3})}}) {
    const Tensor y = custom_op(
        "my_op", {leaf({1, 2})}, [](const Tensors& in) { return in[0].sum(); },
        [&](const BackwardContext&) { return result; });
    EXPECT_TRUE(throws([&] { y.backward(); }, {"my_op"}));
    EXPECT_TRUE(is_grad_enabled());
  }
}

TEST(GradContext, MayReadAGradientThatItAlsoAccumulatesInto) {
  const Tensor w = leaf_with_grad({0}, {1});
  const Tensor v = leaf({0});
  (w + v).backward({.gradient = w.grad()});
  EXPECT_TRUE(equals(cat({w.grad(), v.grad()}), {2, 1}));
  const Tensor by_its_gradient = w * w.grad();
  (by_its_gradient + w * 5).backward();
  EXPECT_TRUE(equals(w.grad(), {2 + 2 + 5}));
}

TEST(GradContext, AClearedGradientLeavesItsMemoryToTheForwardOnlyOnTheCpu) {
  const Tensor w = ones({1 << 18}, on_device()).requires_grad_();
  const int64_t without = live_bytes();
  for (int step = 0; step < 2; ++step) {
    (w * 2).sum().backward();
    EXPECT_EQ(w.grad().mean().item(), 2);
    w.set_grad({});
    EXPECT_EQ(live_bytes() - without, device().is_cpu() ? 0 : 1 << 20);
  }
}

}  // namespace
}  // namespace lockstep::test
