// Sorting, extremes along a dimension, and scans.

#include <algorithm>

#include "support/support.h"

namespace lockstep::test {
namespace {

TEST(Sort, IsStableWithNanAsTheLargest) {
  for (const DType dtype : kFloatingTypes) {
    const Tensor x = vec({2, kNan, 0, -0.0, kInf, 2, -kInf, kNan}, dtype);
    const auto [sorted, indices] = sort(x);
    EXPECT_TRUE(equals(sorted, {-kInf, 0, 0, 2, 2, kInf, kNan, kNan}));
    EXPECT_TRUE(identical(indices, vec({6, 2, 3, 0, 5, 4, 1, 7}, I64)));
    EXPECT_TRUE(equals(argsort(x, 0, {.descending = true}), {1, 7, 4, 0, 5, 2, 3, 6}));
    EXPECT_TRUE(equals(topk(x, 4).indices, {1, 7, 4, 0}));
    EXPECT_TRUE(equals(topk(x, 1, 0, {.largest = false}).values, {-kInf}));
    EXPECT_TRUE(equals(x.max(0).indices, {1}) && equals(x.min(0).values, {kNan}));
  }
  EXPECT_TRUE(equals(argsort(tensor({INT64_MAX, INT64_MIN, INT64_MAX - 1}, on_device(I64))), {1, 2, 0}));
  EXPECT_TRUE(equals(sort(vec({1, 0, 1}, Bool)).values, {0, 1, 1}));
}

TEST(Sort, LongLinesAgreeWithAStableSort) {
  const Tensor x = integers({300, 2}, -20, 20).to(F32);
  const Tensor indices = argsort(x, 0);
  for (const int64_t column : {0, 1}) {
    const Values line = values(x.select(1, column));
    Values expected = values(counting(300));
    std::ranges::stable_sort(expected, {}, [&](double i) { return line[static_cast<size_t>(i)]; });
    EXPECT_TRUE(equals(indices.select(1, column), expected));
  }
  EXPECT_TRUE(identical(topk(x, 5, 0, {.largest = false}).indices, indices.slice(0, 0, 5)));
}

TEST(Sort, ValuesAreDifferentiable) {
  const Tensor x = sin(counting({2, 3, 2, 2}, F64) * 5);  // no two round to the same bf16
  EXPECT_TRUE(behaves({[](In a) { return square(sort(a, 1).values); }, x}));
  EXPECT_TRUE(behaves({[](In a) { return square(topk(a, 2, 1).values); }, x}));
  EXPECT_TRUE(behaves({[](In a) { return a.max(1).values * a.min(1, true).values.squeeze(1); }, x}));
  const Tensor tied = leaf({3, 1, 3});
  EXPECT_TRUE(equals(grad(tied.max(0).values, tied), {1, 0, 0}));
}

TEST(Sort, TakesScalarsAndEmptyTensorsAndRefusesTheImpossible) {
  EXPECT_TRUE(identical(sort(vec({4}).view({})).values, vec({4}).view({})));
  EXPECT_TRUE(identical(vec({4}).view({}).max(0).indices, vec({0}, I64).view({})));
  EXPECT_EQ(sort(sample({0, 3})).indices.shape(), Shape({0, 3}));
  EXPECT_EQ(topk(sample({2, 3}), 0).values.shape(), Shape({2, 0}));
  EXPECT_TRUE(throws([] { topk(sample({2, 3}), 4); }, {"^topk", "[2, 3]", "4"}));
  EXPECT_TRUE(throws([] { sort(sample({2, 3}), 2); }, {"^sort", "[2, 3]"}));
  EXPECT_TRUE(throws([] { sample({2, 0}).max(1); }, {"^max", "[2, 0]"}));
}

TEST(Scans, GiveRunningSumsAndProducts) {
  const Tensor x = vec({1, 2, 3, 4, 5, 6}).view({2, 3});
  EXPECT_TRUE(equals(cumsum(x, 0), {1, 2, 3, 5, 7, 9}) && equals(cumsum(x, -1), {1, 3, 6, 4, 9, 15}));
  EXPECT_TRUE(equals(cumprod(x, 1), {1, 2, 6, 4, 20, 120}));
  EXPECT_TRUE(equals(x.prod(), {720}) && identical(x.prod(0, true), vec({4, 10, 18}).view({1, 3})));
  EXPECT_TRUE(identical(cumsum(vec({1, 0, 1}, Bool), 0), vec({1, 1, 2}, I64)));
  EXPECT_TRUE(identical(cumprod(vec({-200, 200, 1 << 20}, I32), 0),
                        vec({-200, -40'000, -40'000.0 * (1 << 20)}, I64)));
  EXPECT_TRUE(equals(sample({2, 0}).prod(1), {1, 1}));
  EXPECT_TRUE(near(vec({1e30, 1e30, 1e-30, 1e-30}).prod(), {1}));
  EXPECT_TRUE(throws([&] { cumsum(x, 2); }, {"^cumsum", "[2, 3]"}));
}

TEST(Scans, LongLinesCarryAcrossChunks) {
  constexpr int64_t kLength = 4200;
  const Tensor steps = counting({kLength, 1}) + 1;
  EXPECT_TRUE(identical(cumsum(ones({kLength, 2}, on_device(BF16)), 0), steps.to(BF16).expand({kLength, 2})));
  EXPECT_TRUE(matches(cumprod((steps.to(F64) + 1) / steps, 0), steps + 1, 1e-12));
  EXPECT_TRUE(equals(cumprod(where(steps == 70, kInf, ones_like(steps)), 0)[-1], {kInf}));
  EXPECT_TRUE(equals(cumprod(where(steps == 70, kNan, steps - 1), 0)[-1], {kNan}));
  // A chunk's own product overflows, but a zero has come before it.
  EXPECT_TRUE(identical(cumprod(where(steps == 1, 0, steps * 1e20), 0), zeros_like(steps)));
}

TEST(Scans, AreDifferentiableAlsoAtZeros) {
  EXPECT_TRUE(behaves({[](In x) { return square(cumsum(x, 1)); }, positive({2, 3, 2, 2})}));
  for (In x : {positive({2, 4}), vec({2, 0, 3, 0.5, 0, 2, 0, 3}, F64).view({2, 4}), positive({2, 1})}) {
    EXPECT_TRUE(behaves({[](In a) { return cumprod(a, 1); }, x}));
    EXPECT_TRUE(behaves({[](In a) { return a.prod(1); }, x}));
  }
}

}  // namespace
}  // namespace lockstep::test
