#include <algorithm>
#include <numeric>

#include "support/support.h"

namespace lockstep::test {
namespace {

using Reducer = std::function<Tensor(In x, const Dims& dims, bool keepdim)>;
using Fold = std::function<double(const Values&)>;

/// Applies `formula` to each set of elements that `dims` spans, keeping those dimensions.
Tensor by_loop(In x, const Dims& dims, const Fold& formula) {
  Shape kept = x.shape();
  if (dims.empty()) std::fill(kept.begin(), kept.end(), 1);
  for (const int64_t dim : dims) kept[static_cast<int>((dim + x.dim()) % x.dim())] = 1;
  std::vector<Values> sets(kept.numel());
  const Values elements = values(x);
  auto next = elements.begin();
  for_each_index(x.shape(), [&](const Shape& i) {
    int64_t set = 0;
    for (int dim = 0; dim < kept.size(); ++dim) set = set * kept[dim] + i[dim] % kept[dim];
    sets[set].push_back(*next++);
  });
  auto set = sets.begin();
  return tabulate(kept, [&](const Shape&) { return formula(*set++); });
}

Verdict reduces(const Reducer& op, const Fold& formula) {
  for (const Dims& dims : {Dims{}, Dims{0}, Dims{1}, Dims{-1}, Dims{0, 2}, Dims{2, 1}}) {
    for (const DType dtype : kFloatingTypes) {
      const Tensor x = sample({3, 4, 5}, dtype);
      const Tensor expected = by_loop(x, dims, formula);
      if (op(x, dims, true).dtype() != dtype) return testing::AssertionFailure() << "it changes " << dtype;
      if (Verdict verdict = matches(op(x, dims, true), expected); !verdict)
        return verdict << " over " << dims;
      if (Verdict verdict = matches(op(transposed(x), dims, false), expected.squeeze()); !verdict) {
        return verdict << " over " << dims << " when column-major";
      }
    }
  }
  for (const Dims& dims : {Dims{}, Dims{0, 2}}) {
    const Call call([&](In x) { return op(x, dims, true); }, sample({2, 3, 5}));
    if (Verdict verdict = differentiates(call); !verdict) return verdict << " over " << dims;
  }
  const auto along_one = [&](In x) { return op(x, {1}, false); };
  if (Verdict verdict = differentiates({along_one, sample({0, 3})}); !verdict) return verdict;
  return behaves({along_one, sample({2, 5, 3})});
}

double total(const Values& set) { return std::accumulate(set.begin(), set.end(), 0.0); }
double average(const Values& set) { return total(set) / static_cast<double>(set.size()); }
double largest(const Values& set) { return *std::max_element(set.begin(), set.end()); }
double smallest(const Values& set) { return *std::min_element(set.begin(), set.end()); }
double first_largest(const Values& set) {
  return static_cast<double>(std::max_element(set.begin(), set.end()) - set.begin());
}
double first_smallest(const Values& set) {
  return static_cast<double>(std::min_element(set.begin(), set.end()) - set.begin());
}

double variance(const Values& set, int correction) {
  const double mean = average(set);
  double sum = 0;
  for (const double x : set) sum += (x - mean) * (x - mean);
  return sum / static_cast<double>(std::ssize(set) - correction);
}

double p_norm(const Values& set, double p) {
  double result = 0;
  for (const double x : set)
    result = p == kInf ? std::max(result, std::abs(x)) : result + std::pow(std::abs(x), p);
  return p == kInf ? result : std::pow(result, 1 / p);
}

double log_sum_exp(const Values& set) {
  double sum = 0;
  for (const double x : set) sum += std::exp(x);
  return std::log(sum);
}

TEST(Reduction, SumsAndMeansMatchLoops) {
  EXPECT_TRUE(reduces(&Tensor::sum, total));
  EXPECT_TRUE(reduces(&Tensor::mean, average));
  EXPECT_TRUE(reduces(&Tensor::logsumexp, log_sum_exp));
}

TEST(Reduction, ExtremesMatchLoops) {
  EXPECT_TRUE(reduces(&Tensor::amax, largest));
  EXPECT_TRUE(reduces(&Tensor::amin, smallest));
}

TEST(Reduction, VarianceMatchesLoopsWithAnyCorrection) {
  for (const int correction : {0, 1}) {
    EXPECT_TRUE(reduces([=](In x, const Dims& dims, bool keep) { return x.var(dims, correction, keep); },
                        [=](const Values& set) { return variance(set, correction); }));
  }
  EXPECT_TRUE(reduces([](In x, const Dims& dims, bool keep) { return x.std(dims, 1, keep); },
                      [](const Values& set) { return std::sqrt(variance(set, 1)); }));
  EXPECT_TRUE(near(vec({10001, 10002, 10003}).var(), {1}));
}

TEST(Reduction, NormsMatchLoops) {
  for (const double p : {1.0, 2.0, 3.5, kInf}) {
    EXPECT_TRUE(reduces([=](In x, const Dims& dims, bool keep) { return x.norm(p, dims, keep); },
                        [=](const Values& set) { return p_norm(set, p); }))
        << "p = " << p;
  }
  EXPECT_TRUE(throws([] { vec({1}).norm(0); }, {"^norm"}));
}

TEST(Reduction, TheNormOfZerosHasFiniteDerivatives) {
  for (const double p : {1.0, 2.0, 3.0, kInf}) {
    const Tensor x = leaf({0, 0});
    EXPECT_TRUE(equals(grad(x.norm(p), x), {0, 0})) << "p = " << p;
  }
  const Tensor x = leaf({0, 0});
  const Tensor slope = grad(x.norm(), x, {.create_graph = true});
  EXPECT_TRUE(equals(isfinite(grad(slope.sum(), x)), {1, 1}));
}

TEST(Reduction, EachOfOuterLengthAndInnerMayBeLong) {
  const std::vector<Shape> shapes{{1, 70001, 1}, {7001, 3, 1}, {1, 3, 7001}, {1, 9001, 3},
                                  {3, 9001, 1},  {301, 67, 1}, {5, 131, 37}};
  for (const Shape& shape : shapes) {
    for (const DType dtype : {F32, BF16}) {
      const Tensor x = positive(shape, dtype);
      EXPECT_TRUE(matches(x.sum(1, true), by_loop(x, 1, total))) << shape;
      EXPECT_TRUE(matches(x.argmax(1, true), by_loop(x, 1, first_largest))) << shape;
    }
    const Tensor x = positive(shape);
    EXPECT_TRUE(matches(x.amin(1, true), by_loop(x, 1, smallest))) << shape;
    EXPECT_TRUE(matches(x.mean(1, true), by_loop(x, 1, average))) << shape;
    EXPECT_TRUE(matches(x.norm(2, 1, true), by_loop(x, 1, [](const Values& set) { return p_norm(set, 2); })));
  }
}

TEST(Reduction, EveryTypeReducesAlongRowsAndColumns) {
  for (const DType dtype : kAllTypes) {
    for (const Shape& shape : {Shape{3, 5}, Shape{3, 1100}, Shape{1100, 3}}) {
      const Tensor x = integers(shape, 0, 3, dtype);
      for (const int dim : {0, 1}) {
        EXPECT_TRUE(matches(x.sum(dim, true), by_loop(x, dim, total)));
        EXPECT_TRUE(matches(x.amax(dim, true), by_loop(x, dim, largest)));
        EXPECT_TRUE(matches(x.argmin(dim, true), by_loop(x, dim, first_smallest)));
      }
    }
    EXPECT_EQ(vec({1}, dtype).sum().dtype(), is_floating_point(dtype) ? dtype : I64);
    EXPECT_EQ(vec({1}, dtype).argmax().dtype(), I64);
  }
}

TEST(Reduction, SixteenBitTypesAccumulateInWiderOnes) {
  EXPECT_TRUE(equals(ones({4096}, on_device(BF16)).sum(), {4096}));
  EXPECT_TRUE(equals(full({4096}, 100, on_device(F16)).mean(), {100}));
  EXPECT_TRUE(equals(vec({300, 400}, F16).norm(), {500}));
  EXPECT_TRUE(near(vec({300, -300, 300, -300}, F16).std({}, 0), {300}));
}

TEST(Reduction, SumsAreReproducible) {
  const Tensor x = sample({50001}, F32);
  EXPECT_TRUE(identical(x.sum(), x.clone().sum()));
}

TEST(Reduction, TiesGoToTheFirstAndNanBeatsNumbers) {
  const Tensor x = leaf({1, 3, 3, 1});
  EXPECT_EQ(x.argmax().item(), 1);
  EXPECT_EQ(x.argmin().item(), 0);
  EXPECT_TRUE(equals(grad(x.amax(), x), {0, 0.5, 0.5, 0}));
  EXPECT_EQ(counting({2, 3}).transpose(0, 1).slice(0, 0, 2).argmax().item(), 3);
  EXPECT_TRUE(equals(vec({1, kNan, 5}).amax(), {kNan}));
  EXPECT_EQ(vec({1, kNan, -5}).argmin().item(), 1);
}

TEST(Reduction, LogSumExpSurvivesLargeAndInfiniteValues) {
  EXPECT_TRUE(near(vec({1000, 1000}).logsumexp(), {1000 + std::log(2.0)}));
  EXPECT_TRUE(equals(vec({-kInf, -kInf}).logsumexp(), {-kInf}));
  EXPECT_TRUE(equals(vec({kInf, 0}).logsumexp(), {kInf}));
}

TEST(Reduction, AnyAndAllTestForZero) {
  const Tensor x = vec({0, 0, -2, 0, 0.5, 3}).view({3, 2});
  EXPECT_TRUE(identical(x.any(1), vec({0, 1, 1}, Bool)));
  EXPECT_TRUE(identical(x.all(1), vec({0, 0, 1}, Bool)));
  EXPECT_EQ(x.any(0, true).shape(), Shape({1, 2}));
  EXPECT_FALSE(x.all().item<bool>());
}

TEST(Reduction, NothingReducesToTheIdentityOrAnError) {
  const Tensor x = sample({2, 0});
  EXPECT_TRUE(equals(x.sum(1), {0, 0}));
  EXPECT_TRUE(equals(x.norm(), {0}));
  EXPECT_TRUE(equals(x.mean(1), {kNan, kNan}));
  EXPECT_TRUE(equals(x.any(1), {0, 0}));
  EXPECT_TRUE(equals(x.all(1), {1, 1}));
  EXPECT_TRUE(differentiates({[](In a) { return a.sum(1); }, x}));
  EXPECT_TRUE(throws([&] { x.amax(1); }, {"^amax", "[2, 0]"}));
  EXPECT_TRUE(throws([&] { x.argmin(); }, {"^argmin", "[2, 0]"}));
}

TEST(Reduction, AScalarReducesToItself) {
  const Tensor x = sample({});
  EXPECT_TRUE(identical(x.sum(), x));
  EXPECT_TRUE(identical(x.amax(), x));
  EXPECT_TRUE(differentiates({[](In a) { return a.mean(); }, x}));
}

TEST(Reduction, BadDimensionsAreRefused) {
  EXPECT_TRUE(throws([] { sample({2, 3}).sum(2); }, {"^sum", "[2, 3]"}));
  EXPECT_TRUE(throws([] { sample({2, 3}).mean({1, -1}); }, {"^mean"}));
}

TEST(Softmax, MatchesLoopsAlongAnyDimensionAndLength) {
  const std::vector<std::pair<Shape, int>> cases{{{3, 4, 5}, 0}, {{3, 4, 5}, 1}, {{3, 4, 5}, -1},
                                                 {{301, 33}, 1}, {{3, 1025}, 1}, {{1, 20011}, 1}};
  for (const auto& [shape, dim] : cases) {
    for (const DType dtype : kFloatingTypes) {
      const Tensor x = sample(shape, dtype, -2, 2);
      const Array logits(x);
      const Array normaliser(by_loop(x, dim, log_sum_exp));
      const Tensor logs = tabulate(shape, [&](const Shape& i) { return logits(i) - normaliser(i); });
      const Tensor shares =
          tabulate(shape, [&](const Shape& i) { return std::exp(logits(i) - normaliser(i)); });
      EXPECT_TRUE(matches(log_softmax(x, dim), logs));
      EXPECT_TRUE(within(tolerance(dtype), softmax(x, dim), shares));
      EXPECT_EQ(softmax(x, dim).dtype(), dtype);
    }
  }
}

TEST(Softmax, IsDifferentiable) {
  for (const auto op : {softmax, log_softmax}) {
    EXPECT_TRUE(behaves({[=](In x) { return op(x, -1); }, sample({3, 7})}));
    EXPECT_TRUE(behaves({[=](In x) { return op(x, 1); }, sample({2, 5, 3})}));
    EXPECT_TRUE(behaves({[=](In x) { return op(x, 1); }, sample({2, 2051})}));
    EXPECT_TRUE(differentiates({[=](In x) { return op(x, 1); }, sample({0, 3})}));
    EXPECT_TRUE(differentiates({[=](In x) { return op(x, 1); }, sample({3, 0})}));
  }
}

TEST(Softmax, SurvivesLargeAndMaskedLogits) {
  const Tensor x = leaf({-kInf, 10000, 10000});
  EXPECT_TRUE(near(softmax(x, 0), {0, 0.5, 0.5}));
  EXPECT_TRUE(near(log_softmax(x, 0), {-kInf, std::log(0.5), std::log(0.5)}));
  EXPECT_TRUE(near(grad(softmax(x, 0)[1], x), {0, 0.25, -0.25}));
  EXPECT_TRUE(throws([&] { softmax(x, 1); }, {"^softmax", "[3]"}));
}

}  // namespace
}  // namespace lockstep::test
