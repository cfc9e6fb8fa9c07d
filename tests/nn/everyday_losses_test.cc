// The losses on differences and on log-probabilities, and unit vectors.

#include "support/support.h"

namespace lockstep::test {
namespace {

TEST(DifferenceLosses, FollowTheirFormulas) {
  const Tensor x = vec({0.5, -3, 1, 2}, BF16);
  const Tensor target = vec({0, 0, 1, 1}, BF16);
  EXPECT_TRUE(identical(l1_loss(x, target, {.reduction = Reduction::None}), vec({0.5, 3, 0, 1})));
  EXPECT_TRUE(
      equals(smooth_l1_loss(x, target, {.reduction = Reduction::None, .beta = 2}), {0.0625, 2, 0, 0.25}));
  EXPECT_TRUE(equals(huber_loss(x, target, {.reduction = Reduction::Sum, .delta = 2}), {0.125 + 4 + 0.5}));
  EXPECT_TRUE(equals(smooth_l1_loss(x, target, {.beta = 0}), {4.5 / 4}));
  const Tensor at_the_bend = leaf({1, -1});
  EXPECT_TRUE(equals(grad(huber_loss(at_the_bend, vec({0, 0}), {.reduction = Reduction::Sum}), at_the_bend),
                     {1, -1}));
  EXPECT_TRUE(behaves(
      {[](In a, In b) { return l1_loss(a, b) * smooth_l1_loss(a, b, {.beta = 0.4}) * huber_loss(a, b); },
       sample({3, 4}), sample({3, 4})}));
  EXPECT_TRUE(throws([&] { l1_loss(x, target.unsqueeze(1)); }, {"^l1_loss", "[4, 1]"}));
  EXPECT_TRUE(throws([&] { huber_loss(x, target, {.delta = 0}); }, {"^huber_loss"}));
  EXPECT_TRUE(
      throws([&] { mse_loss(x, target, {.reduction = Reduction::BatchMean}); }, {"^mse_loss", "kl_div"}));
}

TEST(NllLoss, IsCrossEntropyAfterALogSoftmax) {
  const Tensor logits = sample({3, 4, 2});
  const Tensor labels = vec({0, 3, -100, 1, 2, 2}, I64).view({3, 2});
  const Tensor weight = positive({4});
  for (const Reduction reduction : {Reduction::None, Reduction::Mean, Reduction::Sum})
    EXPECT_TRUE(matches(nll_loss(log_softmax(logits, 1), labels, {.weight = weight, .reduction = reduction}),
                        cross_entropy(logits, labels, {.weight = weight, .reduction = reduction})));
  EXPECT_TRUE(equals(nll_loss(vec({-1, -2}), vec({1}, I64)[0]), {2}));
  EXPECT_TRUE(behaves({[&](In x) { return square(nll_loss(x, labels)); }, positive({3, 4, 2})}));
  EXPECT_TRUE(throws([&] { nll_loss(logits, labels[0]); }, {"^nll_loss", "[3, 4, 2]", "[2]"}));
}

TEST(KlDiv, IsZeroWhereTheTargetIs) {
  const Tensor log_q = log(vec({0.25, 0.75, 0, 0.5, 0.25, 0.25})).view({2, 3}).requires_grad_();
  const Tensor p = vec({0.5, 0.5, 0, 1, 0, 0}).view({2, 3});
  const double sum = 0.5 * std::log(2) + 0.5 * std::log(2.0 / 3) + std::log(2);
  EXPECT_TRUE(near(kl_div(log_q, p, {.reduction = Reduction::BatchMean}), {sum / 2}));
  EXPECT_TRUE(near(kl_div(log_q, log(p), {.log_target = true}), {sum / 6}));
  EXPECT_TRUE(equals(grad(kl_div(log_q, p, {.reduction = Reduction::Sum}), log_q), values(0 - p)));
  EXPECT_TRUE(behaves({[](In x, In target) { return kl_div(x, target, {.reduction = Reduction::None}); },
                       sample({2, 3}), positive({2, 3})}));
}

TEST(UnitVectors, DivideByTheNormOrByEps) {
  const Tensor x = vec({3, -4, 0, 0}, F16).view({2, 2});
  EXPECT_TRUE(near(normalize(x), {0.6, -0.8, 0, 0}) &&
              equals(normalize(x, {.p = 1, .dim = 0}), {1, -1, 0, 0}));
  EXPECT_TRUE(near(cosine_similarity(x, vec({0, 2}, F16)), {-0.8, 0}));
  EXPECT_TRUE(near(cosine_similarity(vec({1e30, 1e30}), vec({1e30}), {.dim = 0}), {1}));
  EXPECT_TRUE(behaves({[](In a) { return normalize(a); }, sample({2, 3, 2, 2})}));
  EXPECT_TRUE(behaves(
      {[](In a, In b) { return cosine_similarity(a, b, {.dim = -1}); }, sample({2, 1, 3}), sample({4, 3})}));
  EXPECT_TRUE(throws([&] { cosine_similarity(x, vec({1, 2, 3})); }, {"^cosine_similarity", "[2, 2]", "[3]"}));
}

}  // namespace
}  // namespace lockstep::test
