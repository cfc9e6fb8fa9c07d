// Each kind of equation against the ops that it stands for.

#include "support/support.h"

namespace lockstep::test {
namespace {

TEST(Einsum, EqualsItsPlainForm) {
  const Tensor a = sample({2, 3, 4});
  const Tensor b = sample({2, 4, 5});
  const Tensor m = sample({3, 3});
  EXPECT_TRUE(matches(einsum("bij,bjk->bik", {a, b}), matmul(a, b)));
  EXPECT_TRUE(
      matches(einsum("...ij, ...jk -> k...i", {a, b.slice(0, 0, 1)}), matmul(a, b[0]).permute({2, 0, 1})));
  EXPECT_TRUE(matches(einsum("kj,jA", {a[0], b[0]}), matmul(a[0], b[0]).transpose(0, 1)));
  EXPECT_TRUE(matches(einsum("i,j->ij", {m[0], m[1]}), m[0].unsqueeze(1) * m[1]));
  EXPECT_TRUE(matches(einsum("li,bij,bjk->l", {m, a, b}), matmul(m, matmul(a, b)).sum({0, 2})));
  EXPECT_TRUE(matches(einsum("b...->b", {a}), a.sum({1, 2})));
  EXPECT_TRUE(matches(einsum("b...,->b...", {a, m[0][0]}), a * m[0][0]));
  EXPECT_TRUE(equals(einsum("ii", {counting({3, 3})}), {12}));
  EXPECT_TRUE(equals(einsum("iji->ji", {counting({2, 2, 2})}), {0, 5, 2, 7}));
  EXPECT_TRUE(equals(einsum("ij,jk->ik", {sample({1, 0}), sample({0, 2})}), {0, 0}));
}

TEST(Einsum, IsDifferentiable) {
  EXPECT_TRUE(behaves({[](In q, In k) { return einsum("bhqd,bhkd->bqhk", {q, k}); }, sample({2, 2, 3, 4}),
                       sample({2, 1, 2, 4})}));
  EXPECT_TRUE(behaves({[](In m, In v) { return einsum("ii,i->i", {m, v}); }, sample({3, 3}), sample({3})}));
}

TEST(Einsum, RefusesAnEquationThatDoesNotFit) {
  const Tensor a = sample({2, 3});
  EXPECT_TRUE(throws([&] { einsum("ij,jk", {a}); }, {"^einsum", "2 operands"}));
  EXPECT_TRUE(throws([&] { einsum("ij,jk", {a, a}); }, {"^einsum", "[2, 3]"}));
  for (const char* equation : {"ijk", "i", "ii", "i1", "ij->k", "ij->ii", "i..j", "ij->->", "......", ""})
    EXPECT_TRUE(throws([&] { einsum(equation, {a}); }, {"^einsum", equation}));
  EXPECT_TRUE(throws([] { einsum("", {}); }, {"^einsum"}));
}

}  // namespace
}  // namespace lockstep::test
