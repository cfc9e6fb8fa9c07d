// A result that fits its dtype is right, whatever its intermediates are, and a dtype that cannot hold one is
// refused.

#include <cmath>

#include "support/support.h"

namespace lockstep::test {
namespace {

double largest_of(DType dtype) { return dtype == F16 ? 60000 : dtype == F64 ? 0x1.8p1023 : 0x1.8p127; }

/// `x` over `unit`, in f64, so that tolerances are relative.
Tensor in_units(In x, double unit) { return x.detach().to(F64) / unit; }

TEST(Extremes, AFiniteFillStaysFinite) {
  const Tensor mask = vec({0, 1, 1, 1}, Bool).view({2, 2});
  const Tensor scores = ones({2, 2}, on_device(F16));
  for (In filled : {masked_fill(scores, mask, -1e9), masked_fill(scores, mask, full({}, -1e9, on_device())),
                    where(mask, -1e9, scores), where(mask, tensor(-1e9), scores)}) {
    EXPECT_TRUE(equals(filled, {1, -65504, -65504, -65504}));
    EXPECT_TRUE(equals(softmax(filled, -1), {1, 0, 0.5, 0.5}));
  }
  EXPECT_TRUE(equals(masked_fill(scores, mask, -kInf), {1, -kInf, -kInf, -kInf}));
  EXPECT_TRUE(isfinite(masked_fill(scores.to(BF16), mask, -3.4028234e38)).all().item<bool>());
  EXPECT_TRUE(throws([&] { where(mask, 300, scores.to(U8)); }, {"^where", "300", "u8"}));
}

TEST(Extremes, EqualElementsNormaliseToZero) {
  for (const DType dtype : kFloatingTypes) {
    for (const double value : {100.1, 1234.567, dtype == F16 ? 6e4 : 1.2345e10, largest_of(dtype)}) {
      for (const int64_t width : {100, 896}) {
        const Tensor x = full({2, 2, width}, value, on_device(dtype));
        const Tensor mean = x[0].select(1, 0);
        for (In y :
             {layer_norm(x, {width}), group_norm(x, 1), batch_norm(x, {}, {}, {}, {}, {.training = true}),
              batch_norm(x, mean, zeros_like(mean)), x.var(), x.std(2), x.var({0, 2})}) {
          EXPECT_TRUE(equals(y, Values(y.numel(), 0))) << dtype << ' ' << value << ' ' << y.shape();
        }
      }
    }
  }
}

TEST(Extremes, NormsDoNotDependOnTheScaleOfTheirInput) {
  const std::function<Tensor(In)> norms[] = {
      [](In x) { return layer_norm(x, {8}, {}, {}, 1e-20); },
      [](In x) { return rms_norm(x, {8}, {}, 1e-20); }, [](In x) { return group_norm(x, 1, {}, {}, 1e-20); },
      [](In x) { return batch_norm(x, {}, {}, {}, {}, {.training = true, .eps = 1e-20}); }};
  for (const auto& [dtype, scale] : {std::pair{F32, 0x1p100}, {BF16, 0x1p100}, {F64, 0x1p900}}) {
    const Tensor x = sample({2, 3, 8}, dtype).requires_grad_();
    const Tensor large = (x.detach() * scale).requires_grad_();
    const GradOptions options{.grad_output = sample(x.shape(), dtype)};
    for (const auto& norm : norms) {
      EXPECT_TRUE(matches(norm(large), norm(x))) << dtype;
      EXPECT_TRUE(matches(grad(norm(large), large, options) * scale, grad(norm(x), x, options))) << dtype;
    }
  }
}

TEST(Extremes, SumsOfLargeAndSmallElementsAreRightWhereTheResultFits) {
  for (const DType dtype : kFloatingTypes) {
    const double most = largest_of(dtype);
    const Tensor large = full({2, 3, 80}, most, on_device(dtype));
    for (In mean : {large.mean(), large.mean(2), large.mean({0, 2}), avg_pool2d(large, 2)})
      EXPECT_TRUE(near(in_units(mean, most), Values(mean.numel(), 1), tolerance(dtype))) << dtype;
    EXPECT_TRUE(equals(lerp(vec({-most}, dtype), vec({most}, dtype), 0.5), {0})) << dtype;

    const double huge = dtype == F16 ? 0x1p12 : dtype == F64 ? 0x1p1000 : 0x1p120;
    for (const double unit : {huge, 1 / huge}) {
      const Tensor x = leaf({3 * unit, -4 * unit}, dtype);
      EXPECT_TRUE(near(in_units(x.norm(), unit), {5}, tolerance(dtype))) << dtype << ' ' << unit;
      EXPECT_TRUE(near(grad(x.norm(), x), {0.6, -0.8})) << dtype << ' ' << unit;
      EXPECT_TRUE(near(in_units(x.norm(3), unit), {std::cbrt(91.0)}, tolerance(dtype)))
          << dtype << ' ' << unit;
      EXPECT_TRUE(near(in_units(x.std(), unit), {std::sqrt(24.5)}, tolerance(dtype))) << dtype << ' ' << unit;
    }
  }
  // One square overflows, and their mean does not.
  const Tensor outlier = zeros({100}, on_device());
  outlier[0].fill_(1e20);
  EXPECT_TRUE(near(in_units(outlier.var(), 1e38), {1}, tolerance(F32)));
  EXPECT_TRUE(near(in_units(mse_loss(outlier, zeros_like(outlier)), 1e38), {1}, tolerance(F32)));
}

TEST(Extremes, ANumberKeepsItsSizeThoughTheDtypeCannotHoldIt) {
  EXPECT_TRUE(near(vec({1e-30}) * 1e40 / 1e10, {1}));
  EXPECT_TRUE(equals(vec({0, 1}, F16) < 1e-10, {1, 0}));
  EXPECT_TRUE(equals(vec({-kInf, 0}, F16) >= -1e9, {0, 1}));
}

TEST(Extremes, SixteenBitGradientsAreRoundedOnlyAtTheEnd) {
  // Each product is 90,000, beyond f16, and the parameter is f32.
  const Tensor gain = tensor(1.0, on_device()).requires_grad_();
  EXPECT_TRUE(
      equals(grad(vec({300, 300}, F16) * gain, gain, {.grad_output = vec({300, 300}, F16)}), {180000}));
  // g / b is 2^17, and -g * a / b^2 is -2^15.
  const Tensor b = leaf({0x1p-7}, F16);
  EXPECT_TRUE(equals(grad(vec({0x1p-9}, F16) / b, b, {.grad_output = vec({0x1p10}, F16)}), {-0x1p15}));
  // The result rounds to -1, from which the slope cannot be told.
  const Tensor x = leaf({-9}, F16);
  EXPECT_TRUE(within(1e-3, grad(expm1(x), x), vec({std::exp(-9)})));
  const Tensor far = leaf({1e30, -1e30});
  for (const bool create_graph : {false, true})
    EXPECT_TRUE(equals(grad(gelu(far, {GeluApproximation::Tanh}).sum(), far, {.create_graph = create_graph}),
                       {1, 0}));
}

TEST(Extremes, ManySmallContributionsToASixteenBitGradientAddUp) {
  for (const bool create_graph : {false, true}) {
    const Tensor w = leaf({1, 1});
    const Tensor narrow = w.to(BF16);  // in which 256 + 1 is 256
    Tensors uses;
    for (int i = 0; i < 300; ++i) uses.push_back(i % 3 == 0 ? narrow.slice(0, 0, 2) : narrow);
    EXPECT_TRUE(equals(grad(stack(uses).to(F32).sum(), w, {.create_graph = create_graph}), {300, 300}));
  }
}

TEST(Creation, LinspaceTakesWholeStepsExactly) {
  for (const DType dtype : {I32, I64, F16, F32, F64}) {
    EXPECT_TRUE(identical(linspace(-5, 5, 11, on_device(dtype)), arange(-5, 6, 1, on_device(dtype))))
        << dtype;
    EXPECT_TRUE(identical(linspace(999, 0, 1000, on_device(dtype)), arange(999, -1, -1, on_device(dtype))))
        << dtype;
  }
  EXPECT_TRUE(equals(linspace(-1e308, 1e308, 3, on_device(F64)), {-1e308, 0, 1e308}));
}

TEST(Creation, WhatADtypeCannotHoldIsRefusedBeforeAnythingIsDrawnOrWritten) {
  const Tensor half = zeros({2}, on_device(F16));
  const StateDict before = default_generator().state_dict();
  const std::pair<std::string, std::function<void()>> refused[] = {
      {"full", [] { full({1}, 1e5, on_device(F16)); }},
      {"full", [] { full({1}, 1e39, on_device(F32)); }},
      {"fill_", [&] { half.fill_(-1e9); }},
      {"tensor", [] { tensor({1, 300}, on_device(U8)); }},
      {"tensor", [] { tensor({1e5}, on_device(F16)); }},
      {"arange", [] { arange(0, 300, 1, on_device(U8)); }},
      {"arange", [] { arange(0, 300, 1, on_device(BF16)); }},
      {"arange", [] { arange(0, 1, 0.25, on_device(I64)); }},
      {"linspace", [] { linspace(-1, 1, 3, on_device(U8)); }},
      {"linspace", [] { linspace(0, 1e5, 3, on_device(F16)); }},
      {"randint", [] { randint(0, 1000, {1}, on_device(BF16)); }},
      {"randint", [] { randint(0, 3, {1}, on_device(Bool)); }},
      {"randint", [] { randint(0, 3, {1}, {.device = device(), .requires_grad = true}); }},
      {"randperm", [] { randperm(3000, on_device(F16)); }},
      {"uniform_", [&] { half.uniform_(0, 1e5); }},
      {"uniform_", [&] { half.uniform_(2048.5, 2049.5); }},
      {"normal_", [&] { half.normal_(0, 3e4); }}};
  for (const auto& [op, call] : refused) EXPECT_TRUE(throws(call, {"^" + op})) << op;
  EXPECT_TRUE(identical(default_generator().state_dict(), before));
  EXPECT_TRUE(equals(half, {0, 0}));
  EXPECT_EQ(arange(0, 257, 1, on_device(BF16))[255].item(), 255);
}

TEST(Creation, UniformDrawsStayWithinTheirBounds) {
  for (const DType dtype : kFloatingTypes) {
    for (const auto& [from, to] :
         {std::pair{1.0, 2.0}, {100.0, 101.0}, {-2.0, -1.0}, {0.7, 0.9}, {-0.25, 0.0}}) {
      const Tensor x = empty({4000}, on_device(dtype)).uniform_(from, to);
      EXPECT_GE(x.amin().item(), from) << dtype;
      EXPECT_LT(x.amax().item(), to) << dtype;
      EXPECT_TRUE((x < to).all().item<bool>()) << dtype;
    }
  }
  const Tensor wide = empty({100}, on_device()).uniform_(-3e38, 3e38);
  EXPECT_TRUE((abs(wide) < 3e38).all().item<bool>());
}

TEST(Creation, ACopyThatTheHostCannotHoldIsAnOutOfMemoryError) {
  if (std::getenv("ASAN_OPTIONS") != nullptr || std::getenv("LOCKSTEP_NO_MEMORY_CACHE") != nullptr)
    GTEST_SKIP() << "a sanitizer's operator new ends the process instead of throwing";
  const Tensor vast = vec({1}).expand({int64_t{1} << 55});
  EXPECT_TRUE(throws<OutOfMemoryError>([&] { vast.to_vector<float>(); }, {"^to_vector"}));
}

TEST(Extremes, ASaturatedSigmoidOrTanhKeepsItsGradientIn16Bits) {
  for (const DType dtype : {F16, BF16}) {
    for (const bool create_graph : {false, true}) {
      const Tensor x = vec({4}, dtype).requires_grad_();
      const auto slope = [&](In y) { return grad(y.sum(), x, {.create_graph = create_graph}).item(); };
      const double expected = 1 / std::pow(std::cosh(4), 2);
      EXPECT_NEAR(slope(tanh(x)), expected, expected / 128);
      EXPECT_NEAR(slope(sigmoid(2 * x)), expected / 2, expected / 256);
    }
  }
}

TEST(Extremes, ASmallPowersNormAndAnUnderflowingExponentialsGradientFit) {
  EXPECT_NEAR(full({10000}, 1e-6, on_device()).norm(0.1).item() / 1e34, 1, 1e-4);
  const Tensor x = leaf({-20}, F16);
  EXPECT_NEAR(grad(exp(x), x, {.grad_output = vec({60000}, F16)}).item() / (60000 * std::exp(-20)), 1, 1e-3);
}

TEST(Extremes, ARangeWhoseValuesWouldMeetIsRefused) {
  EXPECT_TRUE(throws([] { arange(128.5, 136, 1, on_device(BF16)); }, {"bf16", "steps of 1"}));
  EXPECT_TRUE(throws([] { linspace(0, 5, 6, on_device(Bool)); }, {"bool"}));
}

TEST(Extremes, NeighbouringValuesOfBf16AreDrawnEquallyOften) {
  const Tensor x = empty({1 << 15}, on_device(BF16)).uniform_(1, 2);
  // Each of the 128 values is expected 256 times, give or take 16.
  for (const int step : {10, 11, 12}) EXPECT_NEAR((x == 1 + step / 128.0).sum().item(), 256, 70) << step;
}

}  // namespace
}  // namespace lockstep::test
