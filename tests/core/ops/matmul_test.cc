#include "support/support.h"

namespace lockstep::test {
namespace {

Tensor product_by_loop(In a, In b, const Shape& shape) {
  const Array left(a);
  const Array right(b);
  const int64_t inner = a.size(-1);
  return tabulate(shape, [&](const Shape& index) {
    Shape in_left = index;
    Shape in_right = index;
    double sum = 0;
    for (int64_t k = 0; k < inner; ++k) {
      in_left[index.size() - 1] = k;
      in_right[index.size() - 2] = k;
      sum += left(in_left) * right(in_right);
    }
    return sum;
  });
}

Verdict multiplies(In a, In b, const Shape& shape) {
  const Tensor product = matmul(a, b);
  if (product.dtype() != a.dtype()) return testing::AssertionFailure() << "it gave " << product.dtype();
  return matches(product, product_by_loop(a, b, shape));
}

/// Rows that are contiguous but further apart than their length.
Tensor padded(In x) { return cat({x, x}, -1).slice(-1, 0, x.size(-1)); }

TEST(Matmul, MatchesLoopsInEveryLayoutAndType) {
  for (const DType dtype : kFloatingTypes) {
    for (const auto left : {packed, transposed, padded, strided, misaligned}) {
      for (const auto right : {packed, transposed, padded, strided, misaligned}) {
        EXPECT_TRUE(multiplies(left(sample({5, 7}, dtype)), right(sample({7, 3}, dtype)), {5, 3}));
      }
    }
  }
}

TEST(Matmul, BatchesBroadcast) {
  const std::vector<std::array<Shape, 3>> cases{{{{4, 2, 3}, {4, 3, 5}, {4, 2, 5}}},
                                                {{{4, 2, 3}, {3, 5}, {4, 2, 5}}},
                                                {{{2, 3}, {4, 3, 5}, {4, 2, 5}}},
                                                {{{2, 1, 2, 3}, {3, 3, 4}, {2, 3, 2, 4}}}};
  for (const auto& [left, right, result] : cases) {
    for (const DType dtype : kFloatingTypes) {
      EXPECT_TRUE(multiplies(sample(left, dtype), sample(right, dtype), result));
      EXPECT_TRUE(multiplies(transposed(sample(left, dtype)), padded(sample(right, dtype)), result));
    }
    EXPECT_TRUE(behaves({matmul, sample(left), sample(right)})) << left << " by " << right;
  }
}

TEST(Matmul, TakesExpandedOperandsAndSizesOfOne) {
  EXPECT_TRUE(multiplies(sample({1, 3}).expand({4, 3}), sample({3, 1}).expand({3, 5}), {4, 5}));
  EXPECT_TRUE(multiplies(sample({2, 3}).expand({4, 2, 3}), sample({4, 5, 3}).transpose(1, 2), {4, 2, 5}));
  EXPECT_TRUE(multiplies(strided(sample({1, 3})), strided(sample({3, 1})), {1, 1}));
  EXPECT_TRUE(multiplies(strided(sample({4, 1})), transposed(sample({1, 5})), {4, 5}));
}

TEST(Matmul, EachSizeMayBeLarge) {
  for (const DType dtype : {F32, F16}) {
    EXPECT_TRUE(multiplies(sample({131, 37}, dtype), transposed(sample({37, 67}, dtype)), {131, 67}));
    EXPECT_TRUE(multiplies(sample({3, 5}, dtype), sample({5, 9001}, dtype), {3, 9001}));
    EXPECT_TRUE(multiplies(sample({9001, 5}, dtype), sample({5, 3}, dtype), {9001, 3}));
    EXPECT_TRUE(multiplies(positive({2, 9001}, dtype), positive({9001, 3}, dtype), {2, 3}));
    EXPECT_TRUE(multiplies(sample({301, 7, 9}, dtype), sample({301, 9, 5}, dtype), {301, 7, 5}));
  }
}

TEST(Matmul, TilesOfALargeResultMeetExactly) {
  if (device().is_cuda()) GTEST_SKIP() << "only the CPU backend cuts a product into tiles";
  // With a = u v' and b = w z', the product is (v . w) u z', and small integers keep it exact.
  const Tensor u = integers({1100, 1}, -2, 3, F32), z = integers({1, 1000}, -2, 3, F32);
  const Tensor v = integers({1, 600}, -1, 2, F32), w = integers({600, 1}, -1, 2, F32);
  const Tensor bias = integers({1000}, -9, 10, F32);
  const Tensor expected = (v.view(-1) * w.view(-1)).sum() * u * z + bias;
  for (const DType dtype : {F32, F16}) {
    const Tensor a = (u * v).to(dtype), b = (w * z).to(dtype);
    EXPECT_TRUE((linear(a, b.transpose(0, 1), bias.to(dtype)) == expected).all().item<bool>());
    EXPECT_TRUE((linear(a.transpose(0, 1).clone().transpose(0, 1), b.transpose(0, 1).clone(),
                        bias.to(dtype)) == expected)
                    .all()
                    .item<bool>());
  }
}

TEST(Matmul, VectorsLoseTheirDimension) {
  const Tensor matrix = counting({2, 3});
  EXPECT_TRUE(identical(matmul(matrix, vec({1, 2, 3})), vec({8, 26})));
  EXPECT_TRUE(identical(matmul(vec({1, 2}), matrix), vec({6, 9, 12})));
  EXPECT_TRUE(identical(matmul(vec({1, 2}), vec({3, 4})), vec({11})[0]));
  EXPECT_TRUE(behaves({matmul, sample({2, 3, 5}), sample({5})}));
  EXPECT_TRUE(behaves({matmul, sample({3}), sample({2, 3, 5})}));
  EXPECT_TRUE(behaves({matmul, positive({5}), positive({5})}));
}

TEST(Matmul, AnEmptyInnerSizeGivesZeros) {
  EXPECT_TRUE(identical(matmul(sample({2, 0}), sample({0, 3})), zeros({2, 3}, on_device(F64))));
  EXPECT_TRUE(differentiates({matmul, sample({2, 0}), sample({0, 3})}));
  EXPECT_TRUE(differentiates({matmul, sample({0, 4}), sample({4, 3})}));
  EXPECT_TRUE(differentiates({matmul, sample({0, 2, 4}), sample({4, 3})}));
}

TEST(Matmul, MismatchedOperandsAreRefused) {
  EXPECT_TRUE(
      throws([] { matmul(sample({32, 100}), sample({10, 1})); }, {"^matmul", "[32, 100]", "[10, 1]"}));
  EXPECT_TRUE(
      throws([] { matmul(sample({2, 1, 1}), sample({3, 1, 1})); }, {"^matmul", "[2, 1, 1]", "[3, 1, 1]"}));
  EXPECT_TRUE(throws([] { matmul(sample({}), sample({1})); }, {"^matmul"}));
  EXPECT_TRUE(throws([] { matmul(vec({1}, F32), vec({1}, F64)); }, {"^matmul", "f32", "f64"}));
  EXPECT_TRUE(throws([] { matmul(vec({1}, I64), vec({1}, I64)); }, {"^matmul", "i64"}));
}

TEST(Linear, AddsTheBiasToTheProductWithTheTransposedWeight) {
  for (const DType dtype : kFloatingTypes) {
    const Tensor x = sample({2, 3, 7}, dtype);
    const Tensor weight = sample({5, 7}, dtype);
    const Tensor bias = sample({5}, dtype);
    const Tensor product = product_by_loop(x, weight.transpose(0, 1), {2, 3, 5});
    EXPECT_TRUE(matches(linear(x, weight), product));
    EXPECT_TRUE(matches(linear(x, weight, bias), product + tensor(values(bias))));
  }
  EXPECT_TRUE(equals(linear(sample({2, 0}, F32), sample({2, 0}, F32), vec({1, 2})), {1, 2, 1, 2}));
}

TEST(Linear, IsDifferentiableForAnyLeadingDimensions) {
  for (const Shape& shape : {Shape{7}, Shape{3, 7}, Shape{2, 3, 7}, Shape{0, 7}}) {
    EXPECT_TRUE(behaves({linear, sample(shape), sample({5, 7}), sample({5})})) << shape;
  }
}

TEST(Linear, AWeightsGradientNeedsNoTemporaryAndStillTakesItsWeight) {
  const Tensor weight = sample({64, 128}, F32).requires_grad_();
  linear(full({1, 128}, 1, on_device(F32)), weight).sum().backward({.weight = 1});
  const Tensor loss = linear(full({2, 128}, 2.5, on_device(F32)), weight).sum();
  const int64_t before = memory_stats(device()).live_bytes;
  reset_peak_memory_stats(device());
  loss.backward({.weight = 3});
  if (device().is_cpu()) {  // cuBLASLt may ask for a workspace
    EXPECT_LT(memory_stats(device()).peak_bytes - before, weight.numel() * 4);
  }
  linear(full({1, 128}, kNan, on_device(F32)), weight).sum().backward({.weight = 0});
  EXPECT_TRUE(identical(weight.grad(), full({64, 128}, (1 * 1 + 3 * 5) / 4.0, on_device(F32))));
}

// Rounded to bf16, 257 would be 256.
TEST(Linear, UnderAutocastItsProductsGradientsGoIntoF32Unrounded) {
  const Tensor x = ones({1, 257, 1}, on_device(F32)).requires_grad_();
  const Tensor weight = ones({257, 1}, on_device(F32)).requires_grad_();
  const amp::Autocast autocast(BF16);
  const Tensor hidden = x * 1;
  (linear(hidden, weight) + linear(hidden, weight)).sum().backward();
  for (In input : {x, weight}) EXPECT_TRUE(equals(input.grad(), Values(257, 2 * 257)));
}

TEST(Linear, LayersWithOneInputShareItsCastUntilItChanges) {
  const Tensor weight = ones({1, 1024}, on_device(F32)).requires_grad_();
  const Tensor x = ones({64, 1024}, on_device(F32)).requires_grad_() * 1;
  const amp::Autocast autocast(BF16);
  const Tensor first = linear(x, weight);
  const int64_t before = memory_stats(device()).live_bytes;
  const Tensor second = linear(x, weight);
  EXPECT_LT(memory_stats(device()).live_bytes - before, x.numel());
  x.detach().fill_(2);
  EXPECT_TRUE(equals(linear(x, weight), Values(64, 2048)));
  second.sum().backward();
  EXPECT_TRUE(equals(weight.grad(), Values(1024, 64)));
}

TEST(Linear, AProductIsNotAddedToAGradientThatAnotherInputShares) {
  const Tensor a = leaf({1, 2});
  const Tensor b = leaf({3, 4});
  const Tensor other = (b * 1).view({1, 2});
  const Tensor x = (a * 1).view({1, 2});
  const Tensor y = linear(x, full({2, 2}, 5, on_device(F32)));
  const Tensor seed = ones({1, 2}, on_device(F32));
  (y + (x + other)).backward({.gradient = seed});
  EXPECT_TRUE(equals(a.grad(), {11, 11}));
  EXPECT_TRUE(equals(b.grad(), {1, 1}));
  EXPECT_TRUE(equals(seed, {1, 1}));
}

TEST(Linear, AWeightConvertedAfterTheForwardGetsItsGradient) {
  nn::Linear layer(2, 1, {.bias = false});
  layer.to(device());
  const Tensor loss = layer(vec({3, 4}).view({1, 2})).sum();
  layer.to(F64);
  loss.backward();
  EXPECT_TRUE(identical(layer.weight.grad(), vec({3, 4}, F64).view({1, 2})));
}

TEST(Linear, MismatchedOperandsAreRefused) {
  EXPECT_TRUE(throws([] { linear(sample({2, 3}), sample({5, 4})); }, {"^linear", "[2, 3]", "[5, 4]"}));
  EXPECT_TRUE(throws([] { linear(sample({2, 3}), sample({5, 3}), sample({4})); }, {"^linear", "[4]"}));
}

}  // namespace
}  // namespace lockstep::test
