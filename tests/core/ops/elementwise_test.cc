#include <algorithm>

#include "support/support.h"

namespace lockstep::test {
namespace {

using Unary = std::function<Tensor(In)>;
using Binary = std::function<Tensor(In, In)>;
using Ternary = std::function<Tensor(In, In, In)>;
using Formula = std::function<double(double, double, double)>;

constexpr std::array kIntegerTypes{U8, I32, I64};

/// Compares `call` with `formula`, which gets one element of each input, in each layout.
Verdict follows(const Call& call, const Formula& formula, DType result_dtype) {
  const Array a(call.inputs.front());
  const Array b(call.inputs[call.inputs.size() / 2]);
  const Array c(call.inputs.back());
  const Tensor expected =
      tabulate(call.inputs.front().shape(), [&](const Shape& i) { return formula(a(i), b(i), c(i)); });
  for (const auto layout : {packed, strided, misaligned}) {
    Tensors inputs;
    for (In input : call.inputs) inputs.push_back(layout(input));
    const Tensor result = call.function(inputs);
    if (result.dtype() != result_dtype) return testing::AssertionFailure() << "it gave " << result.dtype();
    if (Verdict verdict = matches(result, expected); !verdict) return verdict;
  }
  return testing::AssertionSuccess();
}

/// Values in every floating-point type, and derivatives, on [low, high].
Verdict computes(const Unary& op, double (*formula)(double), double low = -3, double high = 3) {
  const auto of_first = [&](double x, double, double) { return formula(x); };
  for (const DType dtype : kFloatingTypes) {
    if (Verdict verdict = follows({op, sample({5, 7}, dtype, low, high)}, of_first, dtype); !verdict)
      return verdict;
  }
  for (const Shape& shape : {Shape{}, Shape{0, 3}}) {
    if (Verdict verdict = differentiates({op, sample(shape, F64, low, high)}); !verdict) return verdict;
  }
  return behaves({op, sample({3, 7}, F64, low, high)});
}

Verdict computes(const Binary& op, double (*formula)(double, double)) {
  const auto of_two = [&](double a, double b, double) { return formula(a, b); };
  for (const DType dtype : kFloatingTypes) {
    for (const Shape& other : {Shape{5, 7}, Shape{7}, Shape{5, 1}, Shape{}}) {
      const Call call(op, positive({5, 7}, dtype), positive(other, dtype));
      if (Verdict verdict = follows(call, of_two, dtype); !verdict) return verdict;
    }
  }
  const std::vector<std::pair<Shape, Shape>> shapes{{{2, 1, 5}, {3, 1}}, {{}, {4}}, {{0, 3}, {3}}};
  for (const auto& [left, right] : shapes) {
    if (Verdict verdict = differentiates({op, positive(left), positive(right)}); !verdict) return verdict;
  }
  return behaves({op, positive({3, 7}), positive({3, 7})});
}

Verdict compares(const Binary& op, bool (*formula)(double, double)) {
  const auto of_two = [&](double a, double b, double) { return formula(a, b) ? 1.0 : 0.0; };
  for (const DType dtype : kAllTypes) {
    const Call call(op, integers({5, 7}, 0, 3, dtype), integers({5, 7}, 0, 3, dtype));
    if (Verdict verdict = follows(call, of_two, Bool); !verdict) return verdict;
  }
  return follows({op, vec({kNan, 1, kNan, kInf}), vec({1, kNan, kNan, kInf})}, of_two, Bool);
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

Tensor exact_gelu(In x) { return gelu(x); }
Tensor tanh_gelu(In x) { return gelu(x, {.approximate = GeluApproximation::Tanh}); }

TEST(Unary, SignsAndRoundingFollowTheirDefinitions) {
  EXPECT_TRUE(computes([](In x) { return -x; }, [](double x) { return -x; }));
  EXPECT_TRUE(computes(abs, std::fabs));
  EXPECT_TRUE(computes(sign, [](double x) { return x == 0 ? 0 : std::copysign(1.0, x); }));
  EXPECT_TRUE(computes(floor, std::floor));
  EXPECT_TRUE(computes(ceil, std::ceil));
  EXPECT_TRUE(computes(round, std::nearbyint));
  EXPECT_TRUE(equals(round(vec({0.5, 1.5, 2.5, -0.5, -1.5})), {0, 2, 2, 0, -2}));
}

TEST(Unary, PowersAndRootsFollowTheirDefinitions) {
  EXPECT_TRUE(computes(square, [](double x) { return x * x; }));
  EXPECT_TRUE(computes(sqrt, std::sqrt, 0.25, 9));
  EXPECT_TRUE(computes(rsqrt, [](double x) { return 1 / std::sqrt(x); }, 0.25, 9));
  EXPECT_TRUE(computes(reciprocal, [](double x) { return 1 / x; }, 0.25, 9));
  EXPECT_TRUE(computes([](In x) { return pow(x, 3); }, [](double x) { return x * x * x; }));
  EXPECT_TRUE(
      computes([](In x) { return pow(x, -1.5); }, [](double x) { return std::pow(x, -1.5); }, 0.5, 3));
  EXPECT_TRUE(computes([](In x) { return pow(2, x); }, std::exp2));
}

TEST(Unary, TranscendentalFunctionsFollowTheirDefinitions) {
  EXPECT_TRUE(computes(exp, std::exp));
  EXPECT_TRUE(computes(expm1, std::expm1));
  EXPECT_TRUE(computes(log, std::log, 0.25, 9));
  EXPECT_TRUE(computes(log1p, std::log1p, -0.5, 9));
  EXPECT_TRUE(computes(sin, std::sin));
  EXPECT_TRUE(computes(cos, std::cos));
  EXPECT_TRUE(computes(erf, std::erf));
}

TEST(Unary, ActivationsFollowTheirDefinitions) {
  EXPECT_TRUE(computes(relu, [](double x) { return std::max(x, 0.0); }));
  EXPECT_TRUE(
      computes([](In x) { return leaky_relu(x, 0.2); }, [](double x) { return x > 0 ? x : 0.2 * x; }));
  EXPECT_TRUE(computes(exact_gelu, [](double x) { return x * std::erfc(-x / std::sqrt(2.0)) / 2; }));
  EXPECT_TRUE(computes(tanh_gelu, [](double x) {
    return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
  }));
  EXPECT_TRUE(computes(silu, [](double x) { return x * logistic(x); }));
  EXPECT_TRUE(computes(sigmoid, logistic));
  EXPECT_TRUE(computes(tanh, std::tanh));
  EXPECT_TRUE(computes(softplus, [](double x) { return std::log1p(std::exp(x)); }));
  EXPECT_TRUE(near(leaky_relu(vec({-100})), {-1}));
}

TEST(Unary, ActivationsAndTheirGradientsSurviveLargeInputs) {
  const Tensor x = leaf({-1000, 1000});
  EXPECT_TRUE(near(sigmoid(x), {0, 1}));
  EXPECT_TRUE(near(tanh(x), {-1, 1}));
  for (const auto op : {softplus, silu, exact_gelu, tanh_gelu}) {
    EXPECT_TRUE(near(op(x), {0, 1000}));
    EXPECT_TRUE(near(grad(op(x).sum(), x), {0, 1}));
    EXPECT_TRUE(near(grad(op(x).sum(), x, {.create_graph = true}), {0, 1}));
  }
}

TEST(Unary, Expm1AndLog1pKeepTinyArguments) {
  EXPECT_TRUE(within(1e-6, expm1(vec({1e-12})), vec({1e-12})));
  EXPECT_TRUE(within(1e-6, log1p(vec({1e-12})), vec({1e-12})));
}

TEST(Unary, IntegersStayIntegersWhereTheResultIsOne) {
  for (const DType dtype : {I32, I64}) {
    const Tensor x = integers({5, 7}, -9, 9, dtype);
    EXPECT_TRUE(follows({[](In a) { return -a; }, x}, [](double a, double, double) { return -a; }, dtype));
    EXPECT_TRUE(follows({abs, x}, [](double a, double, double) { return std::abs(a); }, dtype));
    EXPECT_TRUE(follows({sign, x}, [](double a, double, double) { return std::clamp(a, -1.0, 1.0); }, dtype));
    EXPECT_TRUE(follows({relu, x}, [](double a, double, double) { return std::max(a, 0.0); }, dtype));
    EXPECT_TRUE(follows({square, x}, [](double a, double, double) { return a * a; }, dtype));
    EXPECT_TRUE(follows({sin, x}, [](double a, double, double) { return std::sin(a); }, F32));
    for (const auto op : {floor, ceil, round}) EXPECT_TRUE(identical(op(x), x));
  }
}

TEST(Unary, KinksHavePyTorchsGradients) {
  const Tensor zero = leaf({0});
  EXPECT_TRUE(equals(grad(relu(zero), zero), {0}));
  EXPECT_TRUE(equals(grad(abs(zero), zero), {0}));
  EXPECT_TRUE(equals(grad(leaky_relu(zero, 0.25), zero), {0.25}));
  EXPECT_TRUE(equals(grad(pow(zero, 0), zero), {0}));
  EXPECT_TRUE(equals(grad(pow(zero, 2), zero), {0}));
  const Tensor two = leaf({2});
  EXPECT_TRUE(equals(grad(pow(zero, two), two), {0}));
}

TEST(Binary, ArithmeticFollowsItsDefinition) {
  const std::vector<std::pair<Binary, double (*)(double, double)>> ops{
      {[](In a, In b) { return a + b; }, [](double a, double b) { return a + b; }},
      {[](In a, In b) { return a - b; }, [](double a, double b) { return a - b; }},
      {[](In a, In b) { return a * b; }, [](double a, double b) { return a * b; }},
      {[](In a, In b) { return pow(a, b); }, std::pow},
      {[](In a, In b) { return maximum(a, b); }, std::fmax},
      {[](In a, In b) { return minimum(a, b); }, std::fmin}};
  for (size_t i = 0; i < ops.size(); ++i) {
    EXPECT_TRUE(computes(ops[i].first, ops[i].second)) << "op " << i;
    const auto formula = ops[i].second;
    const auto of_two = [&](double a, double b, double) { return formula(a, b); };
    for (const DType dtype : kIntegerTypes) {
      const Call call(ops[i].first, integers({5, 7}, 2, 7, dtype), integers({5, 7}, 0, 3, dtype));
      EXPECT_TRUE(follows(call, of_two, dtype)) << "op " << i;
    }
  }
  EXPECT_TRUE(computes([](In a, In b) { return a / b; }, [](double a, double b) { return a / b; }));
}

TEST(Binary, ANumberMayStandOnEitherSide) {
  EXPECT_TRUE(computes([](In x) { return 2 - x * 3; }, [](double x) { return 2 - x * 3; }, 1, 3));
  EXPECT_TRUE(computes([](In x) { return 3 / x + 0.5; }, [](double x) { return 3 / x + 0.5; }, 1, 3));
  EXPECT_TRUE(
      computes([](In x) { return maximum(x / 4, 0.25); }, [](double x) { return std::max(x / 4, 0.25); }));
}

TEST(Binary, ComparisonsWorkInEveryTypeAndAreFalseForNan) {
  EXPECT_TRUE(compares([](In a, In b) { return a == b; }, [](double a, double b) { return a == b; }));
  EXPECT_TRUE(compares([](In a, In b) { return a != b; }, [](double a, double b) { return a != b; }));
  EXPECT_TRUE(compares([](In a, In b) { return a < b; }, [](double a, double b) { return a < b; }));
  EXPECT_TRUE(compares([](In a, In b) { return a <= b; }, [](double a, double b) { return a <= b; }));
  EXPECT_TRUE(compares([](In a, In b) { return a > b; }, [](double a, double b) { return a > b; }));
  EXPECT_TRUE(compares([](In a, In b) { return a >= b; }, [](double a, double b) { return a >= b; }));
  EXPECT_TRUE(equals(vec({1, 2}, I64) < 1.5, {1, 0}));
  EXPECT_FALSE((leaf({1}) > 0).requires_grad());
}

TEST(Binary, LogicFollowsItsTruthTables) {
  const Tensor a = vec({0, 0, 1, 1}, Bool);
  const Tensor b = vec({0, 1, 0, 1}, Bool);
  EXPECT_TRUE(identical(a & b, vec({0, 0, 0, 1}, Bool)));
  EXPECT_TRUE(identical(a | b, vec({0, 1, 1, 1}, Bool)));
  EXPECT_TRUE(identical(~a, vec({1, 1, 0, 0}, Bool)));
  EXPECT_TRUE(throws([] { ~vec({1}); }, {"bool"}));
}

TEST(Binary, NanIsDetectedAndWins) {
  for (const DType dtype : kFloatingTypes) {
    const Tensor x = vec({kNan, kInf, -kInf, 1}, dtype);
    EXPECT_TRUE(identical(isnan(x), vec({1, 0, 0, 0}, Bool)));
    EXPECT_TRUE(identical(isfinite(x), vec({0, 0, 0, 1}, Bool)));
    EXPECT_TRUE(equals(maximum(x, 2), {kNan, kInf, 2, 2}));
    EXPECT_TRUE(equals(minimum(2, x), {kNan, 2, -kInf, 1}));
    EXPECT_TRUE(equals(relu(x), {kNan, kInf, 0, 1}));
    EXPECT_TRUE(equals(clamp(x, 0, 2), {kNan, 2, 0, 1}));
  }
  EXPECT_TRUE(equals(isfinite(vec({3}, I64)), {1}));
}

TEST(Binary, EqualExtremesShareTheGradient) {
  const Tensor a = leaf({1, 2, 3});
  const Tensor b = leaf({2, 2, 2});
  EXPECT_TRUE(equals(grad(maximum(a, b).sum(), a), {0, 0.5, 1}));
  EXPECT_TRUE(equals(grad(minimum(a, b).sum(), b), {0, 0.5, 1}));
}

TEST(Binary, IntegersAreExactAndWrapAround) {
  const int64_t beyond_double = (int64_t{1} << 60) + 1;
  EXPECT_EQ((tensor({beyond_double}, on_device(I64)) + 2).item<int64_t>(), beyond_double + 2);
  EXPECT_TRUE(identical(vec({250}, U8) + 10, vec({4}, U8)));
  EXPECT_TRUE(identical(vec({7}, I64) / vec({2}, I64), vec({3.5})));
}

TEST(Binary, ShapesThatDoNotBroadcastAreRefused) {
  EXPECT_TRUE(throws([] { sample({2, 3}) + sample({4}); }, {"^add", "[2, 3]", "[4]"}));
  EXPECT_TRUE(throws([] { maximum(sample({0}), sample({2})); }, {"^maximum", "[0]", "[2]"}));
  EXPECT_TRUE(throws([] { sample({2}) + Tensor(); }));
}

TEST(Ternary, WhereSelectsInEveryType) {
  for (const DType dtype : kAllTypes) {
    const Call call([](In condition, In a, In b) { return where(condition, a, b); },
                    integers({5, 7}, 0, 2, Bool), integers({5, 7}, 0, 9, dtype), integers({7}, 0, 9, dtype));
    EXPECT_TRUE(
        follows(call, [](double condition, double a, double b) { return condition != 0 ? a : b; }, dtype));
  }
  const Tensor mask = integers({3, 5}, 0, 2, Bool);
  EXPECT_TRUE(behaves({[&](In a, In b) { return where(mask, a, b); }, sample({3, 5}), sample({3, 1})}));
  EXPECT_TRUE(identical(where(vec({1, 0}, Bool), 1.5, 0), vec({1.5, 0})));
  EXPECT_TRUE(equals(where(vec({1, 0}, Bool), vec({1, kNan}), -kInf), {1, -kInf}));
  EXPECT_TRUE(throws([] { where(vec({1}), 1, 0); }, {"^where", "bool"}));
}

TEST(Ternary, ClampTakesNumbersTensorsOrOneBound) {
  const Ternary op = [](In x, In low, In high) { return clamp(x, low, high); };
  for (const DType dtype : {U8, I32, I64, F16, BF16, F32, F64}) {
    const Call call(op, integers({5, 7}, 0, 9, dtype), integers({5, 7}, 0, 4, dtype),
                    integers({5, 7}, 4, 9, dtype));
    EXPECT_TRUE(
        follows(call, [](double x, double low, double high) { return std::clamp(x, low, high); }, dtype));
  }
  EXPECT_TRUE(behaves({op, sample({3, 7}, F64, -3, 3), -positive({7}), positive({3, 1})}));
  EXPECT_TRUE(
      computes([](In x) { return clamp(x, -1, 2); }, [](double x) { return std::clamp(x, -1.0, 2.0); }));
  EXPECT_TRUE(computes([](In x) { return clamp(x, 1); }, [](double x) { return std::max(x, 1.0); }));
  EXPECT_TRUE(computes([](In x) { return clamp(x, {}, 1); }, [](double x) { return std::min(x, 1.0); }));
  const Tensor x = leaf({-1, 0, 1, 2});
  EXPECT_TRUE(equals(grad(clamp(x, 0, 1).sum(), x), {0, 1, 1, 0}));
}

TEST(Ternary, LerpInterpolatesAndIsExactAtTheEnds) {
  const Ternary op = [](In a, In b, In weight) { return lerp(a, b, weight); };
  for (const DType dtype : kFloatingTypes) {
    const Call call(op, sample({5, 7}, dtype), sample({5, 7}, dtype), sample({5, 7}, dtype));
    EXPECT_TRUE(follows(call, [](double a, double b, double w) { return a + w * (b - a); }, dtype));
  }
  EXPECT_TRUE(behaves({op, sample({3, 7}), sample({7}), sample({3, 1}, F64, 0, 1)}));
  EXPECT_TRUE(behaves({[](In a, In b) { return lerp(a, b, 0.25); }, sample({3, 7}), sample({3, 7})}));
  EXPECT_TRUE(equals(lerp(vec({1e10, 1}), vec({1, 1e10}), vec({1, 0})), {1, 1}));
}

TEST(Elementwise, LargeTensorsAreCoveredToTheLastElement) {
  const auto formula = [](double a, double b, double) { return a * b; };
  const Binary multiply = [](In a, In b) { return a * b; };
  EXPECT_TRUE(follows({multiply, sample({70001}, F32), sample({70001}, F32)}, formula, F32));
  EXPECT_TRUE(follows({multiply, sample({301, 131}, F16), sample({131}, F16)}, formula, F16));
  EXPECT_TRUE(follows({multiply, sample({7, 5, 1001}, BF16), sample({5, 1}, BF16)}, formula, BF16));
}

TEST(Elementwise, BroadcastsAcrossEightDimensions) {
  const Tensor a = sample({2, 1, 2, 1, 2, 1, 2, 1});
  const Tensor b = sample({1, 3, 1, 2, 1, 2, 1, 3});
  const Array left(a);
  const Array right(b);
  EXPECT_TRUE(
      matches(a - b, tabulate({2, 3, 2, 2, 2, 2, 2, 3}, [&](const Shape& i) { return left(i) - right(i); })));
}

TEST(Promotion, TensorsFollowPyTorchsTable) {
  const std::vector<std::array<DType, 3>> table{
      {Bool, U8, U8},   {U8, I32, I32},  {I32, I64, I64}, {I64, F16, F16},  {I64, BF16, BF16},
      {F16, BF16, F32}, {F16, F32, F32}, {F32, F64, F64}, {Bool, F32, F32}, {BF16, F64, F64}};
  for (const auto& [a, b, result] : table) {
    EXPECT_TRUE(identical(vec({1}, a) + vec({2}, b), vec({3}, result)));
    EXPECT_TRUE(identical(vec({2}, b) * vec({1}, a), vec({2}, result)));
  }
}

TEST(Promotion, NumbersAndScalarTensorsOnlyRaiseTheCategory) {
  EXPECT_EQ((vec({1}, F16) * 2.5).dtype(), F16);
  EXPECT_EQ((vec({1}, U8) + 1).dtype(), U8);
  EXPECT_EQ((vec({1}, Bool) + 1).dtype(), I64);
  EXPECT_EQ((vec({1}, I64) * 2.5).dtype(), F32);
  EXPECT_EQ((vec({1}, F16) * ones({}, on_device(F64))).dtype(), F16);
  EXPECT_EQ((vec({1}, I32) * ones({}, on_device(I64))).dtype(), I32);
  EXPECT_EQ((vec({1}, I32) * ones({}, on_device(F64))).dtype(), F64);
  EXPECT_EQ((ones({}, on_device(F16)) * ones({}, on_device(F32))).dtype(), F32);
}

TEST(Promotion, ANumberIsNotRoundedToSixteenBits) { EXPECT_TRUE(equals(vec({0.25}, F16) * 131072, {32768})); }

TEST(Promotion, EachGradientHasItsInputsType) {
  const Tensor a = leaf({2}, F16);
  const Tensor b = leaf({3}, F64);
  const Tensors slopes = grad(a * b, {a, b});
  EXPECT_TRUE(identical(slopes[0], vec({3}, F16)));
  EXPECT_TRUE(identical(slopes[1], vec({2}, F64)));
}

TEST(Unary, SineAndCosineAreRightForHugeArguments) {
  for (const DType dtype : {F32, F64}) {
    const double largest =
        dtype == F64 ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max();
    const Tensor x = vec({-0.0, 1e5, -3e9, 1e22, largest, kInf, kNan}, dtype);
    Values sines = values(x);
    Values cosines = sines;
    for (double& value : sines) value = std::sin(value);
    for (double& value : cosines) value = std::cos(value);
    for (const Tensor& layout : {x, strided(x)}) {
      EXPECT_TRUE(near(sin(layout), sines));
      EXPECT_TRUE(near(cos(layout), cosines));
    }
  }
}

}  // namespace
}  // namespace lockstep::test
