#include "support/support.h"

namespace lockstep::test {
namespace {

using Norm = std::function<Tensor(In x, In weight, In bias)>;
/// Numbers the sets of elements that are normalised together, or the entries of the weight.
using Numbering = std::function<int64_t(const Shape& index)>;

Tensor norm_by_loop(In x, In weight, In bias, const Numbering& set_of, const Numbering& channel_of) {
  const Array input(x);
  const Values scale = values(weight);
  const Values shift = values(bias);
  Values count(x.numel());
  Values sum(x.numel());
  Values squares(x.numel());
  for_each_index(x.shape(), [&](const Shape& i) {
    ++count[set_of(i)];
    sum[set_of(i)] += input(i);
  });
  const auto centred = [&](const Shape& i) { return input(i) - sum[set_of(i)] / count[set_of(i)]; };
  for_each_index(x.shape(), [&](const Shape& i) { squares[set_of(i)] += centred(i) * centred(i); });
  return tabulate(x.shape(), [&](const Shape& i) {
    const double deviation = std::sqrt(squares[set_of(i)] / count[set_of(i)] + 1e-5);
    return centred(i) / deviation * scale[channel_of(i)] + shift[channel_of(i)];
  });
}

/// Values in every type, and derivatives. The weight has the size of dimension 1.
Verdict normalises(const Norm& op, const Shape& shape, const Numbering& set_of) {
  for (const DType dtype : kFloatingTypes) {
    const Tensor x = sample(shape, dtype, -1, 2);
    const Tensor weight = positive({shape[1]}, dtype);
    const Tensor bias = sample({shape[1]}, dtype);
    const Tensor y = op(x, weight, bias);
    if (y.dtype() != dtype) return testing::AssertionFailure() << dtype << " became " << y.dtype();
    const Tensor expected = norm_by_loop(x, weight, bias, set_of, [](const Shape& i) { return i[1]; });
    if (Verdict verdict = matches(y, expected); !verdict) return verdict;
  }
  const Call call(op, sample(shape), positive({shape[1]}), sample({shape[1]}));
  if (shape.numel() < 1000) return behaves(call);

  // All of those checks would be slow here, so each gradient is tried along one direction.
  for (In input : call.inputs) input.requires_grad_();
  const Tensor seed = sample(shape);
  const Tensors wide = grad(call.function(call.inputs), call.inputs, {.grad_output = seed});
  const Tensor y = op(call.inputs[0].to(F32), call.inputs[1].to(F32), call.inputs[2].to(F32));
  const Tensors narrow = grad(y, call.inputs, {.grad_output = seed.to(F32)});
  for (size_t i = 0; i < wide.size(); ++i) {
    const Tensor direction = sample(wide[i].shape());
    const auto moved = [&](double step) {
      Tensors inputs = call.inputs;
      inputs[i] = inputs[i] + step * direction;
      return call.function(inputs);
    };
    const Tensor slope = ((moved(1e-5) - moved(-1e-5)) * seed).sum() / 2e-5;
    if (Verdict verdict = matches((wide[i] * direction).sum(), slope, 1e-7); !verdict) return verdict;
    if (Verdict verdict = within(10 * tolerance(F32), narrow[i], wide[i]); !verdict) return verdict;
  }
  return testing::AssertionSuccess();
}

Tensor batch_statistics(In x, In weight, In bias) {
  return batch_norm(x, {}, {}, weight, bias, {.training = true});
}

TEST(LayerNorm, NormalisesEachRow) {
  const Norm op = [](In x, In weight, In bias) { return layer_norm(x, weight.shape(), weight, bias); };
  for (const Shape& shape : {Shape{3, 7}, Shape{0, 7}, Shape{2, 9001}, Shape{601, 33}}) {
    EXPECT_TRUE(normalises(op, shape, [](const Shape& i) { return i[0]; })) << shape;
  }
}

TEST(RmsNorm, DividesEachRowByItsRootMeanSquare) {
  const auto op = [](In x, In weight) { return rms_norm(x, weight.shape(), weight, 0.125); };
  for (const Shape& shape : {Shape{3, 7}, Shape{2, 16}, Shape{0, 7}, Shape{2, 1032}}) {
    const Tensor x = sample(shape, F64, -1, 2);
    const Tensor weight = positive({shape[1]});
    EXPECT_TRUE(matches(op(x, weight), x / sqrt(square(x).mean(-1, true) + 0.125) * weight)) << shape;
    EXPECT_TRUE(shape[1] > 1000 || behaves({op, x, weight})) << shape;
  }
  EXPECT_TRUE(behaves({[](In x) { return rms_norm(x, {3, 5}); }, sample({2, 3, 5})}));
  EXPECT_TRUE(throws([] { rms_norm(sample({2, 3}), 2); }, {"^rms_norm", "[2, 3]", "[2]"}));
  EXPECT_TRUE(throws([] { rms_norm(sample({2, 3}), 3, {}, -1); }, {"^rms_norm", "eps"}));
}

TEST(RmsNorm, SquaresSixteenBitValuesInFp32) {
  EXPECT_TRUE(identical(rms_norm(vec({300, 300, 300, 300}, F16), 4), vec({1, 1, 1, 1}, F16)));
  EXPECT_TRUE(equals(rms_norm(vec({0, 0}, F16), 2), {0, 0}));
  // The default eps is fp32's, 2^-23, and this square is 2^-24.
  EXPECT_TRUE(near(rms_norm(vec({0x1p-12}, BF16), 1), {1 / std::sqrt(3.0)}));
}

TEST(GroupNorm, NormalisesEachGroupOfEachSample) {
  const std::vector<std::pair<Shape, int64_t>> cases{{{2, 6, 5}, 3},   {{2, 4, 3, 3}, 1}, {{3, 8}, 2},
                                                     {{0, 4, 3}, 2},   {{2, 4, 2501}, 2}, {{3, 128, 7, 7}, 1},
                                                     {{130, 6, 17}, 6}};
  for (const auto& entry : cases) {
    const int64_t groups = entry.second;
    const int64_t channels = entry.first[1];
    EXPECT_TRUE(normalises([=](In x, In weight, In bias) { return group_norm(x, groups, weight, bias); },
                           entry.first,
                           [=](const Shape& i) { return i[0] * groups + i[1] / (channels / groups); }))
        << entry.first;
  }
}

TEST(BatchNorm, NormalisesEachChannelInTraining) {
  for (const Shape& shape :
       {Shape{7, 3}, Shape{2, 3, 3, 5}, Shape{6001, 3}, Shape{3, 2, 3001}, Shape{9, 131, 7}}) {
    EXPECT_TRUE(normalises(batch_statistics, shape, [](const Shape& i) { return i[1]; })) << shape;
  }
}

TEST(Normalization, WeightAndBiasAreEachOptional) {
  EXPECT_TRUE(behaves({[](In x) { return layer_norm(x, {3, 5}); }, sample({2, 3, 5})}));
  EXPECT_TRUE(
      behaves({[](In x, In w) { return layer_norm(x, {3, 5}, w); }, sample({2, 3, 5}), sample({3, 5})}));
  EXPECT_TRUE(behaves({[](In x, In b) { return group_norm(x, 2, {}, b); }, sample({2, 4, 5}), sample({4})}));
  EXPECT_TRUE(behaves({[](In x) { return batch_statistics(x, {}, {}); }, sample({3, 2, 5})}));
  const Tensor x = sample({2, 4, 5});
  EXPECT_TRUE(differentiates({[&](In w, In b) { return group_norm(x, 2, w, b); }, sample({4}), sample({4})}));
}

// This holds the fused second derivative to the plain one, and both that and the third to finite differences.
TEST(Normalization, TheInputsGradientCanBeDifferentiatedTwice) {
  const Norm norms[] = {batch_statistics, [](In x, In w, In) { return group_norm(x, 2, w); },
                        [](In x, In w, In) { return layer_norm(x, 4, w); },
                        [](In x, In w, In) { return rms_norm(x, 4, w); }};
  for (const Norm& norm : norms) {
    const auto slope = [&](In x, In weight, In seed) {
      const Tensor at = x.requires_grad() ? x : x.detach().requires_grad_();
      return grad(norm(at, weight, {}), at, {.grad_output = seed, .create_graph = true});
    };
    EXPECT_TRUE(differentiates({slope, sample({2, 4, 4}), positive({4}), sample({2, 4, 4})}));
  }
}

TEST(Normalization, StatisticsSurviveLargeMeansAndSquares) {
  EXPECT_TRUE(near(layer_norm(vec({9999, 10001}), {2}, {}, {}, 0), {-1, 1}));
  EXPECT_TRUE(near(group_norm(vec({9999, 10001}).view({1, 1, 2}), 1, {}, {}, 0), {-1, 1}));
  EXPECT_TRUE(near(layer_norm(vec({300, -300, 300, -300}, F16), {4}), {1, -1, 1, -1}));
  EXPECT_TRUE(near(layer_norm(vec({-1, 1}), {2}, {}, {}, 3), {-0.5, 0.5}));
  EXPECT_TRUE(equals(layer_norm(vec({7, 7}), {2}), {0, 0}));
}

TEST(Normalization, SixteenBitInputsTakeFloatParameters) {
  const Tensor x = sample({2, 4, 5}, F16).requires_grad_();
  const Tensor weight = positive({4}, F32).requires_grad_();
  const Tensor y = group_norm(x, 2, weight);
  EXPECT_EQ(y.dtype(), F16);
  EXPECT_TRUE(matches(y, group_norm(x.to(F32), 2, weight)));
  EXPECT_EQ(grad(y.sum(), weight).dtype(), F32);
}

TEST(BatchNorm, EvaluationUsesTheRunningStatistics) {
  const Tensor mean = vec({1, 2});
  const Tensor variance = vec({3, 15});
  const Tensor y =
      batch_norm(vec({5, 10}).view({1, 2}), mean, variance, vec({2, 3}), vec({1, 0}), {.eps = 1});
  EXPECT_TRUE(near(y, {5, 6}));
  EXPECT_TRUE(equals(mean, {1, 2}));
  const auto op = [&](In x, In weight, In bias) {
    return batch_norm(x, mean.to(x.dtype()), variance.to(x.dtype()), weight, bias);
  };
  EXPECT_TRUE(behaves({op, sample({3, 2, 5}), positive({2}), sample({2})}));
}

TEST(BatchNorm, RunningStatisticsMoveTowardsTheUnbiasedOnesOfGoodBatches) {
  const Tensor mean = vec({0});
  const Tensor variance = vec({1});
  const Tensor count = zeros({}, on_device(I64));
  for (const Values& batch : {Values{2, 6}, Values{}, Values{1, kNan}, Values{1, kInf}}) {
    batch_norm(vec(batch).unsqueeze(1), mean, variance, {}, {},
               {.training = true, .momentum = 0.25, .num_batches_tracked = count});
    EXPECT_TRUE(near(mean, {1}));
    EXPECT_TRUE(near(variance, {0.75 + 0.25 * 8}));
    EXPECT_TRUE(equals(count, {1}));
  }
}

TEST(BatchNorm, OneBadChannelHoldsBackTheStatisticsOfAll) {
  const Tensor mean = strided(zeros({300}, on_device(F32)));
  const Tensor variance = ones({300}, on_device(F32));
  const Tensor x = full({2, 300}, 10, on_device(F32));
  batch_norm(x, mean, variance, {}, {}, {.training = true});
  x[0][299].fill_(kInf);
  batch_norm(x, mean, variance, {}, {}, {.training = true});
  EXPECT_TRUE(near(mean, Values(300, 1)));
  EXPECT_TRUE(near(variance, Values(300, 0.9)));
}

TEST(Normalization, MismatchedShapesAreRefused) {
  const Tensor x = sample({2, 6, 3});
  EXPECT_TRUE(throws([&] { layer_norm(x, {4}); }, {"^layer_norm", "[2, 6, 3]", "[4]"}));
  EXPECT_TRUE(throws([&] { layer_norm(x, {3}, sample({5})); }, {"^layer_norm", "[5]"}));
  EXPECT_TRUE(throws([&] { group_norm(x, 4); }, {"^group_norm", "[2, 6, 3]"}));
  EXPECT_TRUE(throws([&] { group_norm(x, 0); }, {"^group_norm"}));
  EXPECT_TRUE(throws([&] { batch_norm(x, sample({5}), positive({5})); }, {"^batch_norm", "[5]"}));
  EXPECT_TRUE(throws([&] { batch_norm(x, {}, {}); }, {"^batch_norm"}));
  EXPECT_TRUE(throws([] { batch_statistics(sample({1, 3}), {}, {}); }, {"^batch_norm", "[1, 3]"}));
}

TEST(BatchNorm, StatisticsThatOverflowTheirBuffersAreNotStored) {
  const Tensor mean = vec({0}, F16);
  const Tensor variance = vec({1}, F16);
  batch_norm(vec({-2000, 2000}, F16).view({2, 1}), mean, variance, {}, {}, {.training = true});
  EXPECT_TRUE(equals(variance, {1}));
}

}  // namespace
}  // namespace lockstep::test
