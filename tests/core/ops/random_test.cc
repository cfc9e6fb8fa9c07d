#include <algorithm>
#include <thread>

#include "support/support.h"

namespace lockstep::test {
namespace {

constexpr int64_t kDraws = 20001;

/// The sample's mean and variance are within five standard errors of these.
Verdict has_moments(In x, double mean, double variance) {
  const Values draws = values(x);
  const auto count = static_cast<double>(draws.size());
  double first = 0;
  double second = 0;
  for (const double draw : draws) {
    first += draw / count;
    second += (draw - mean) * (draw - mean) / count;
  }
  if (std::abs(first - mean) <= 5 * std::sqrt(variance / count) &&
      std::abs(second - variance) <= 5 * variance * std::sqrt(2 / count)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << x.dtype() << " has mean " << first << " and variance " << second;
}

Values draw() { return values(rand({8}, on_device())); }

TEST(Random, UniformNumbersFillTheHalfOpenUnitInterval) {
  for (const DType dtype : kFloatingTypes) {
    const Tensor x = rand({kDraws}, on_device(dtype));
    EXPECT_TRUE(has_moments(x, 0.5, 1.0 / 12));
    EXPECT_GE(x.amin().item(), 0);
    EXPECT_LT(x.amax().item(), 1);
  }
}

TEST(Random, NormalNumbersHaveGaussianMoments) {
  for (const DType dtype : kFloatingTypes) EXPECT_TRUE(has_moments(randn({kDraws}, on_device(dtype)), 0, 1));
  const Tensor x = randn({kDraws}, on_device());
  EXPECT_NEAR(pow(x, 4).mean().item(), 3, 5 * std::sqrt(96.0 / kDraws));
  EXPECT_NEAR((x.slice(0, 1) * x.slice(0, 0, -1)).mean().item(), 0, 5 * std::sqrt(1.0 / kDraws));
}

TEST(Random, InPlaceFormsShiftAndScaleWithinAView) {
  const Tensor x = zeros({kDraws, 3}, on_device());
  EXPECT_TRUE(has_moments(x.select(1, 0).uniform_(-1, 5), 2, 3));
  EXPECT_TRUE(has_moments(x.select(1, 2).normal_(4, 3), 4, 9));
  EXPECT_FALSE(x.select(1, 1).any().item<bool>());
}

TEST(Random, LikeFormsCopyShapeTypeAndDevice) {
  for (const auto op : {rand_like, randn_like}) {
    const Tensor x = op(sample({3, 5}, F16));
    EXPECT_EQ(x.shape(), Shape({3, 5}));
    EXPECT_EQ(x.dtype(), F16);
    EXPECT_EQ(x.device(), device());
    EXPECT_EQ(op(sample({0})).numel(), 0);
  }
}

TEST(Random, IntegersCoverTheirRange) {
  const Tensor x = randint(-2, 4, {kDraws}, {.device = device()});
  EXPECT_EQ(x.dtype(), I64);
  EXPECT_EQ(x.amin().item(), -2);
  EXPECT_EQ(x.amax().item(), 3);
  EXPECT_TRUE(has_moments(x, 0.5, 35.0 / 12));
}

TEST(Random, APermutationHasEveryNumberOnce) {
  Values order = values(randperm(101, {.device = device()}));
  EXPECT_FALSE(std::is_sorted(order.begin(), order.end()));
  std::sort(order.begin(), order.end());
  EXPECT_TRUE(equals(counting({101}), order));
  EXPECT_EQ(randperm(0).numel(), 0);
}

TEST(Random, ASeedRepeatsItsStream) {
  manual_seed(7);
  const Values first = draw();
  EXPECT_NE(draw(), first);
  manual_seed(8);
  EXPECT_NE(draw(), first);
  manual_seed(7);
  EXPECT_EQ(draw(), first);
}

TEST(Random, TheStreamIsTheSameOnEveryDeviceAndNumberOfThreads) {
  const auto draw_all = [](Device where, int threads) {
    const int previous = get_num_threads();
    set_num_threads(threads);
    manual_seed(3);
    Tensors result{rand({70001}, {.device = where}),
                   rand({33}, {.dtype = F64, .device = where}),
                   randn({33}, {.device = where}),
                   randint(0, 1000, {33}, {.device = where}),
                   dropout(ones({33}, {.device = where}), 0.5),
                   randperm(33, {.device = where})};
    set_num_threads(previous);
    return result;
  };
  const Tensors expected = draw_all(Device::cpu(), 1);
  const Tensors actual = draw_all(device(), 3);
  for (size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(matches(actual[i], expected[i])) << i;
}

TEST(Random, AGuardSwapsTheGeneratorAndCopiesShareTheirPosition) {
  manual_seed(5);
  const std::vector<Values> stream{draw(), draw()};
  const std::vector<Generator> copies(2, Generator(5));
  manual_seed(5);
  for (size_t i = 0; i < 2; ++i) {
    {
      const GeneratorGuard guard(copies[i]);
      EXPECT_EQ(draw(), stream[i]);
    }
    EXPECT_EQ(draw(), stream[i]);
  }
}

TEST(Random, EachThreadHasItsOwnGenerator) {
  manual_seed(5);
  const Values expected = draw();
  manual_seed(5);
  std::thread([&] {
    EXPECT_NE(draw(), expected);
    manual_seed(6);
  }).join();
  EXPECT_EQ(draw(), expected);
}

TEST(Random, ImpossibleRequestsAreRefused) {
  EXPECT_TRUE(throws([] { rand({1}, on_device(I64)); }, {"^rand", "i64"}));
  EXPECT_TRUE(throws([] { randint(3, 3, {1}); }, {"^randint"}));
  EXPECT_TRUE(throws([] { randperm(-1); }, {"^randperm"}));
  EXPECT_TRUE(throws([] { dropout(vec({1}), 1.5); }, {"^dropout"}));
}

TEST(Dropout, ZeroesAShareAndRescalesTheRest) {
  for (const DType dtype : kFloatingTypes) {
    const Tensor x = ones({kDraws}, on_device(dtype)).requires_grad_();
    const Tensor y = dropout(x, 0.75);
    EXPECT_EQ(y.dtype(), dtype);
    EXPECT_TRUE(((y == 0) | (y == 4)).all().item<bool>());
    EXPECT_TRUE(has_moments(y, 1, 3));
    EXPECT_TRUE(identical(grad(y.sum(), x), y));
  }
}

TEST(Dropout, KeepsTheElementsWhoseUniformNumberIsBelowTheRate) {
  for (const int64_t count : {1, 30, 1027, 20001}) {
    manual_seed(0x123456789abcdef);
    rand(1);
    const Tensor kept = (rand(count) < 0.75).to(device());
    for (const DType dtype : kFloatingTypes) {
      const Tensor x = positive({count}, dtype);
      for (In input : {x, misaligned(x)}) {
        manual_seed(0x123456789abcdef);
        rand(1);
        EXPECT_TRUE(matches(dropout(input, 0.25), where(kept, x.to(F64) / 0.75, 0)))
            << count << " of " << dtype;
      }
    }
  }
}

TEST(Dropout, KeepsNoMaskAndStillRepeatsItInBackward) {
  const Tensor x = ones({1 << 14}, on_device()).requires_grad_();
  dropout(x);  // brings the generator to the device
  const int64_t before = memory_stats(device()).live_bytes;
  const Tensor y = dropout(x);
  EXPECT_LE(memory_stats(device()).live_bytes - before, 4 * x.numel() + 1024);
  manual_seed(7);
  dropout(x);
  EXPECT_TRUE(identical(grad(y.sum(), x), y));
}

TEST(Dropout, KeepsAllOrNothingAtTheExtremes) {
  const Tensor x = vec({1, 2, 3});
  EXPECT_TRUE(identical(dropout(x, 0), x));
  EXPECT_TRUE(identical(dropout(x, 0.5, false), x));
  EXPECT_TRUE(equals(dropout(x, 1), {0, 0, 0}));
  EXPECT_TRUE(equals(dropout(vec({kInf, kNan}), 1), {0, 0}));
  EXPECT_TRUE(equals(dropout(vec({})), {}));
}

TEST(Dropout, IsDifferentiableForAFixedMask) {
  const auto op = [](In x) {
    manual_seed(1);
    return square(dropout(x, 0.3));
  };
  EXPECT_TRUE(differentiates({op, sample({3, 7})}));
}

TEST(Multinomial, DrawsInProportionToTheWeights) {
  constexpr int64_t kDraws = 4000;
  const Tensor weights = vec({0, 1, 0, 3, 0});
  for (In picks : {multinomial(weights, kDraws, true), multinomial(weights.expand({kDraws, 5}), 1)}) {
    EXPECT_EQ(picks.device(), device());
    EXPECT_TRUE(((picks == 1) | (picks == 3)).all().item<bool>());
    EXPECT_NEAR((picks == 3).sum().item() / kDraws, 0.75, 4 * std::sqrt(0.75 * 0.25 / kDraws));
  }
}

TEST(Multinomial, RepeatsNothingWithoutReplacement) {
  const Tensor picks = multinomial(vec({1e-300, 0, 1e300, 1}, F64).expand({2, 4}), 3);
  EXPECT_TRUE(identical(picks, vec({2, 3, 0}, I64).expand({2, 3})));
}

TEST(Multinomial, RefusesWeightsThatAreNoDistribution) {
  for (const double bad : {-1.0, kNan, kInf})
    EXPECT_TRUE(throws([&] { multinomial(vec({1, bad}), 1); }, {"^multinomial", "softmax"}));
  EXPECT_TRUE(throws([] { multinomial(vec({0, 0}), 1, true); }, {"0 weights above 0"}));
  EXPECT_TRUE(throws([] { multinomial(vec({1, 0}), 2); }, {"needs 2"}));
  EXPECT_TRUE(throws([] { multinomial(vec({1}), 0); }, {"num_samples"}));
}

}  // namespace
}  // namespace lockstep::test
