// The step as a transaction: clipping, skipping, weighting, and what it may touch.
#include "support/support.h"

namespace lockstep::test {
namespace {

StateDict without_skip_counts(StateDict state) {
  state.erase("skipped_steps");
  state.erase("consecutive_skips");
  return state;
}

TEST(Clip, ScalesToTheLimitAndReturnsTheNormBefore) {
  for (const DType dtype : {F32, F64}) {
    const Tensors params{leaf_with_grad({0}, {3}, dtype), leaf({0}, dtype), leaf_with_grad({0}, {4}, dtype)};
    EXPECT_EQ(optim::clip_grad_norm_(params, 10).item(), 5);
    EXPECT_TRUE(equals(params[0].grad(), {3}));
    EXPECT_EQ(optim::clip_grad_norm_(params, 1).item(), 5);
    EXPECT_TRUE(near(cat({params[0].grad(), params[2].grad()}), {0.6, 0.8}, 1e-6));
    EXPECT_NEAR(optim::clip_grad_norm_(params, 1).item(), 1, 1e-6);
  }
  EXPECT_EQ(optim::clip_grad_norm_({leaf({1})}, 1).item(), 0);
}

TEST(Clip, HugeFiniteGradientsDoNotOverflow) {
  for (const auto& [dtype, unit] : {std::pair{F32, 1e19}, std::pair{F64, 1e200}}) {
    const Tensor w = leaf_with_grad({0, 0}, {3 * unit, 4 * unit}, dtype);
    EXPECT_TRUE(near(optim::clip_grad_norm_({w}, 1), {5 * unit}));
    EXPECT_TRUE(near(w.grad(), {0.6, 0.8}));
  }
  const Tensor w = leaf_with_grad({0, 0}, {3e19, 4e19});
  EXPECT_TRUE(near(optim::SGD({w}, {.lr = 1, .max_grad_norm = 1}).step().grad_norm, {5e19}));
  EXPECT_TRUE(near(w, {-0.6, -0.8}));
}

TEST(Clip, LeavesGradientsAloneIfTheNormIsNotFinite) {
  for (const double bad : {kNan, kInf}) {
    const Tensor w = leaf_with_grad({0, 0}, {bad, 4});
    EXPECT_FALSE(std::isfinite(optim::clip_grad_norm_({w}, 1).item()));
    EXPECT_TRUE(equals(w.grad(), {bad, 4}));
  }
}

TEST(Clip, EachOptimizerOfAStepClipsOnItsOwnAndKeepsTheGradients) {
  const Tensor a = leaf_with_grad({0, 0}, {3, 4});
  const Tensor b = leaf_with_grad({0, 0}, {6, 8});
  optim::SGD first({a}, {.lr = 1, .max_grad_norm = 1});
  optim::SGD second({b}, {.lr = 1, .max_grad_norm = 5});
  EXPECT_TRUE(identical(optim::step(first, second).grad_norm, vec({5, 10})));
  EXPECT_TRUE(near(cat({a, b}), {-0.6, -0.8, -3, -4}));
  EXPECT_TRUE(equals(a.grad(), {3, 4}));
}

TEST(Step, ATensorListedTwiceCountsOnce) {
  const Tensor w = leaf_with_grad({0, 0}, {3, 4});
  const Tensors twice{w, w};
  EXPECT_EQ(optim::clip_grad_norm_(twice, 100).item(), 5);
  EXPECT_EQ(optim::SGD(twice, {.lr = 1}).step().grad_norm.item(), 5);
  EXPECT_TRUE(equals(w, {-3, -4}));
}

TEST(Step, AParameterWithoutAGradientIsNeitherDecayedNorCounted) {
  const Tensors params{leaf_with_grad({1}, {1}), leaf({1})};
  optim::AdamW optimizer(params, {.lr = 0.1, .weight_decay = 1});
  optimizer.step();
  EXPECT_TRUE(near(cat(params), {0.8, 1}));
  optimizer.zero_grad();
  EXPECT_FALSE(params[0].grad().defined());
  params[1].backward();
  optimizer.step();
  EXPECT_TRUE(near(cat(params), {0.8, 0.8}));
  EXPECT_EQ(optimizer.state_dict().at("1.step").item(), 1);
}

TEST(Step, AfterZeroGradTheNextBackwardOverwrites) {
  const Tensor w = leaf_with_grad({1}, {kNan});
  optim::SGD({w}).zero_grad();
  (2 * w).backward();
  EXPECT_TRUE(equals(w.grad(), {2}));
}

TEST(Step, TensorsOfAnySizeAreUpdatedToTheLastElement) {
  for (const DType dtype : {F32, F64}) {
    Tensors params;
    for (const int64_t size : {1, 0, 3, 16383, 16384, 16385, 40001}) {
      params.push_back(sample({size}, dtype).requires_grad_());
      params.back().set_grad(sample({size}, dtype));
    }
    Tensors gradients;
    for (In w : params) gradients.push_back(w.grad());
    const Array g(cat(gradients));
    const Array before(cat(params));
    const Shape shape = cat(params).shape();
    double squares = 0;
    for_each_index(shape, [&](const Shape& i) { squares += g(i) * g(i); });

    EXPECT_TRUE(near(optim::AdamW(params, {.lr = 0.1, .eps = 0.5, .weight_decay = 1}).step().grad_norm,
                     {std::sqrt(squares)}));
    optim::SGD(params, {.lr = 1, .momentum = 0.9}).step();
    optim::clip_grad_norm_(params, 1);
    optim::SGD(params, {.lr = 100}).step();
    EXPECT_TRUE(matches(cat(params),
                        tabulate(shape,
                                 [&](const Shape& i) {
                                   const double after_adamw =
                                       0.9 * before(i) - 0.1 * g(i) / (std::abs(g(i)) + 0.5);
                                   return after_adamw - g(i) - 100 * g(i) / (std::sqrt(squares) + 1e-6);
                                 }),
                        1e-6));
  }
}

TEST(Step, AMisalignedParameterIsUpdatedWithinItsBounds) {
  const Tensor base = zeros({39}, on_device());
  const Tensor w = base.slice(0, 1, -1).detach().requires_grad_();
  w.sum().backward();
  optim::Adam({w}, {.lr = 1}).step();
  Values expected(39, -1);
  expected.front() = expected.back() = 0;
  EXPECT_TRUE(near(base, expected));
}

TEST(Step, StridedAndSixteenBitParametersAreRefused) {
  const Tensor gappy = strided(vec({1, 2})).requires_grad_();
  EXPECT_TRUE(throws([&] { const optim::SGD optimizer({gappy}); }, {"contiguous"}));
  EXPECT_TRUE(throws([] { optim::SGD({leaf_with_grad({1}, {1}, F16)}).step(); }, {"f16"}));
}

TEST(Step, MovesBothEndsOfMoreThanTwoToTheThirtyOneElements) {
  if (!is_switched_on("LOCKSTEP_HUGE_TESTS")) GTEST_SKIP() << "needs 20 GB; set LOCKSTEP_HUGE_TESTS=1";
  const int64_t size = (int64_t{1} << 31) + 5;
  const Tensor w = zeros({size}, on_device()).requires_grad_();
  w.set_grad(ones({1}, on_device()).expand({size}));
  EXPECT_TRUE(near(optim::SGD({w}, {.lr = 1}).step().grad_norm, {std::sqrt(size)}));
  EXPECT_EQ(w[0].item(), -1);
  EXPECT_EQ(w[-1].item(), -1);
}

TEST(Skip, NanInOneGradientLeavesAllWeightsAndMomentsUntouched) {
  const Tensors params{leaf_with_grad({1}, {1}), leaf_with_grad({1, 2}, {3, 4})};
  optim::AdamW optimizer(params, {.max_grad_norm = 1});
  EXPECT_TRUE(identical(optimizer.step().skipped.flatten(), vec({0}, Bool)));
  const Tensor weights = cat(params);
  const StateDict state = without_skip_counts(optimizer.state_dict());
  params[0].set_grad(vec({kNan}));
  optim::clip_grad_norm_(params, 1);
  EXPECT_TRUE(optimizer.step().skipped.item<bool>());
  EXPECT_TRUE(identical(cat(params), weights));
  EXPECT_TRUE(identical(without_skip_counts(optimizer.state_dict()), state));
  EXPECT_EQ(optimizer.skipped_steps(), 1);
}

TEST(Skip, OneInfinityIsFoundAnywhereInALargeGradient) {
  const Tensor w = zeros({40001}, on_device()).requires_grad_();
  optim::SGD optimizer({w});
  for (const int64_t position : {0, 16384, 40000}) {
    const Tensor gradient = ones({40001}, on_device());
    gradient[position].fill_(-kInf);
    w.set_grad(gradient);
    EXPECT_TRUE(optimizer.step().skipped.item<bool>()) << position;
  }
}

TEST(Skip, OnlyAnUnbrokenRunEndsInAnErrorThatNumbersTheParameter) {
  const Tensors params{leaf_with_grad({1}, {1}), leaf({1})};
  optim::SGD optimizer(params, {.max_consecutive_skips = 3});
  const auto run = [&](const Values& gradients) {
    for (const double gradient : gradients) {
      params[1].set_grad(vec({gradient}));
      optimizer.step();
    }
    return optimizer.skipped_steps();
  };
  EXPECT_EQ(run({kNan, kNan, 1, kNan, kNan, 1}), 4);
  EXPECT_TRUE(throws([&] { run({kNan, kNan, kNan}); }, {"parameter 1"}));
}

TEST(Skip, ASkippedStepStillInvalidatesTheGraph) {
  const Tensor w = leaf_with_grad({1}, {kInf});
  const Tensor y = w * w;
  optim::SGD({w}).step();
  EXPECT_TRUE(throws([&] { y.backward(); }, {"was changed in place"}));
}

TEST(Skip, AnIndexOutOfRangeNeverReachesTheWeights) {
  const Tensor w = leaf({1, 2});
  optim::SGD optimizer({w}, {.lr = 1});
  const auto train = [&](In index) {
    optimizer.zero_grad();
    w.index_select(0, index).sum().backward();
    optimizer.step();
    synchronize(device());
  };
  EXPECT_TRUE(throws([&] { train(vec({0, 7}, I64)); }, {"out of range", "7"}));
  EXPECT_TRUE(equals(w, {1, 2}));
  train(vec({0}, I64));
  EXPECT_TRUE(equals(w, {0, 2}));
}

TEST(Weights, GradientsAccumulateToTheWeightedMean) {
  const Tensor w = leaf({0});
  optim::SGD optimizer({w}, {.lr = 1});
  (4 * w).backward({.weight = 1});
  EXPECT_TRUE(equals(w.grad(), {4}));
  (0 * w).backward({.weight = vec({3}, I64)[0]});
  EXPECT_TRUE(equals(w.grad(), {1}));
  EXPECT_EQ(optimizer.step().grad_norm.item(), 1);
  EXPECT_TRUE(equals(w, {-1}));

  optimizer.zero_grad();
  (6 * w).backward({.weight = 0.5});
  EXPECT_TRUE(equals(w.grad(), {6}));
  EXPECT_EQ(optim::clip_grad_norm_({w}, 3).item(), 6);
  EXPECT_TRUE(near(w.grad(), {3}));
}

TEST(Weights, TheTotalIsSharedByAnOptimizersParameters) {
  const Tensors params{leaf({0}), leaf({0})};
  optim::SGD optimizer(params, {.lr = 1});
  (4 * params[0] + 4 * params[1]).backward({.weight = 1});
  (8 * params[0]).backward({.weight = 3});
  optimizer.step();
  EXPECT_TRUE(equals(cat(params), {-7, -1}));
}

TEST(Weights, ZeroDiscardsEvenNan) {
  const Tensor w = leaf({0});
  (kNan * w).backward({.weight = 0});
  (2 * w).backward({.weight = 5});
  (kInf * w).backward({.weight = zeros({}, on_device())});
  EXPECT_TRUE(near(w.grad(), {2}));
}

TEST(Weights, ATotalOfZeroIsNoStepAndNoOverflow) {
  const Tensor w = leaf({1});
  optim::AdamW optimizer({w}, {.lr = 0.1, .weight_decay = 1});
  amp::GradScaler scaler({.init_scale = 8, .growth_interval = 1});
  scaler.backward(kNan * w, {.weight = 0});
  EXPECT_FALSE(optimizer.step().skipped.item<bool>());
  EXPECT_TRUE(equals(w, {1}));
  EXPECT_EQ(optimizer.applied_steps(), 0);
  EXPECT_EQ(scaler.get_scale(), 8);
}

TEST(Weights, AreNotMixedWithUnweightedCallsOrNegative) {
  const Tensor w = leaf({0});
  optim::SGD optimizer({w});
  w.backward({.weight = 2});
  EXPECT_TRUE(throws([&] { w.backward(); }, {"weight"}));
  optimizer.zero_grad();
  w.backward();
  EXPECT_TRUE(throws([&] { w.backward({.weight = 2}); }, {"weight"}));
  optimizer.zero_grad();
  EXPECT_TRUE(throws([&] { w.backward({.weight = -1}); }, {"weight"}));
}

TEST(Weights, FreezingAParameterDoesNotEndTheAccumulation) {
  const Tensors params{leaf({0}), leaf({0}), leaf({0})};
  const optim::SGD optimizer(params);
  (params[0] + params[2]).backward({.weight = 1});
  params[2].requires_grad_(false);
  params[1].backward({.weight = 3});
  EXPECT_TRUE(equals(cat({params[0].grad(), params[1].grad()}), {0.25, 0.75}));
}

TEST(Weights, ClearedLeavesWithoutAnOptimizerShareNothing) {
  const Tensor a = leaf({0});
  const Tensor b = leaf({0});
  (a + b).backward({.weight = 1});
  for (const Tensor& x : {a, b}) x.set_grad({});
  a.backward({.weight = 1});
  b.backward({.weight = 3});
  EXPECT_TRUE(equals(cat({a.grad(), b.grad()}), {1, 1}));
}

TEST(Step, IsSkippedWhenANanLossComesBackThroughRelu) {
  const Tensor w = leaf({kNan});
  mse_loss(relu(2 * w), vec({1})).backward();
  EXPECT_TRUE(optim::SGD({w}).step().skipped.item<bool>());
}

TEST(Step, KeepsAnInfiniteWeightWithoutDecay) {
  const Tensor w = leaf_with_grad({1, -kInf}, {1, 0});
  optim::SGD({w}, {.lr = 1}).step();
  EXPECT_TRUE(equals(w, {0, -kInf}));
}

TEST(Step, ARunOfJointSkipsNamesTheParameterOfEitherOptimizer) {
  optim::SGD clean({leaf_with_grad({0}, {1})}, {.max_consecutive_skips = 2});
  optim::SGD broken({leaf({0}), leaf_with_grad({0}, {kNan})}, {.max_consecutive_skips = 2});
  const auto train = [&] {
    for (int i = 0; i < 20; ++i) optim::step(clean, broken);
  };
  EXPECT_TRUE(throws(train, {"^step", "parameter 1"}));
  EXPECT_NO_THROW(broken.state_dict());
}

}  // namespace
}  // namespace lockstep::test
