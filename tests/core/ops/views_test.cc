// Ops that rearrange elements: views, joining and indexing.
#include "support/support.h"

namespace lockstep::test {
namespace {

Tensor ids(const Values& indices) { return vec(indices, I64); }

/// Squaring makes the second derivative depend on where each element went.
Verdict rearranges(const std::function<Tensor(In)>& op, const Shape& shape) {
  return behaves({[&](In x) { return square(op(x)); }, sample(shape)});
}

TEST(View, ReshapingKeepsTheOrderAndInfersOneSize) {
  const Tensor x = counting({2, 3, 4});
  EXPECT_TRUE(identical(x.view({4, -1}), counting({4, 6})));
  EXPECT_TRUE(identical(x.reshape({-1}), counting({24})));
  EXPECT_TRUE(identical(x.flatten(1), counting({2, 12})));
  EXPECT_TRUE(identical(x.flatten(0, -2), counting({6, 4})));
  EXPECT_EQ(sample({}).flatten().shape(), Shape({1}));
  EXPECT_EQ(sample({0, 3}).view({3, 0, 5}).shape(), Shape({3, 0, 5}));
  EXPECT_EQ(sample({0, 3, 2}).flatten(1).shape(), Shape({0, 6}));
  EXPECT_TRUE(throws([&] { x.view({5, 5}); }, {"^view", "[2, 3, 4]", "[5, 5]"}));
  EXPECT_TRUE(throws([&] { x.reshape({-1, -1}); }, {"^reshape"}));
  EXPECT_TRUE(throws([] { sample({0}).view({0, -1}); }, {"^view"}));
}

TEST(View, NeedsCompatibleStridesWhereReshapeCopies) {
  const Tensor x = counting({2, 3}).transpose(0, 1);
  EXPECT_FALSE(x.is_contiguous());
  EXPECT_TRUE(throws([&] { x.view({6}); }, {"^view", "reshape"}));
  EXPECT_TRUE(equals(x.reshape({6}), {0, 3, 1, 4, 2, 5}));
  EXPECT_EQ(x.contiguous().strides(), Shape({2, 1}));

  const Tensor base = zeros({2, 6}, on_device());
  base.slice(1, 0, 4).view({2, 2, 2}).fill_(1);
  EXPECT_TRUE(equals(base, {1, 1, 1, 1, 0, 0, 1, 1, 1, 1, 0, 0}));
}

TEST(View, PermutingMovesStrides) {
  const Tensor x = counting({2, 3, 4}).permute({2, 0, -2});
  EXPECT_EQ(x.strides(), Shape({1, 12, 4}));
  EXPECT_TRUE(matches(x, tabulate({4, 2, 3}, [](const Shape& i) { return i[0] + 12 * i[1] + 4 * i[2]; })));
  EXPECT_TRUE(matches(counting({150, 131}).transpose(0, -1).contiguous(),
                      tabulate({131, 150}, [](const Shape& i) { return i[0] + 131 * i[1]; }), 0));
  EXPECT_TRUE(throws([&] { x.permute({0, 1, 1}); }, {"^permute"}));
  EXPECT_TRUE(throws([&] { x.permute({0, 1}); }, {"^permute"}));
  EXPECT_TRUE(throws([&] { x.transpose(0, 3); }, {"^transpose", "3"}));
}

TEST(View, ExpandingRepeatsWithoutCopying) {
  const Tensor x = counting({2, 1}).expand({2, -1, 3});
  EXPECT_EQ(x.strides(), Shape({0, 1, 0}));
  EXPECT_TRUE(equals(x, {0, 0, 0, 1, 1, 1, 0, 0, 0, 1, 1, 1}));
  EXPECT_EQ(sample({1}).expand({0}).numel(), 0);
  EXPECT_TRUE(throws([] { sample({2}).expand({3}); }, {"^expand", "[2]", "[3]"}));
}

TEST(View, SqueezingDropsOnlySizeOne) {
  const Tensor x = sample({1, 3, 1});
  EXPECT_EQ(x.squeeze().shape(), Shape({3}));
  EXPECT_EQ(x.squeeze(-1).shape(), Shape({1, 3}));
  EXPECT_EQ(x.squeeze(1).shape(), Shape({1, 3, 1}));
  EXPECT_EQ(x.squeeze().unsqueeze(-1).shape(), Shape({3, 1}));
  EXPECT_EQ(x.squeeze().unsqueeze(0).shape(), Shape({1, 3}));
  EXPECT_TRUE(throws([&] { x.unsqueeze(4); }, {"^unsqueeze"}));
}

TEST(View, SlicingFollowsPython) {
  const Tensor x = counting({7});
  EXPECT_TRUE(equals(x.slice(0, 1, 6, 2), {1, 3, 5}));
  EXPECT_TRUE(equals(x.slice(0, -2), {5, 6}));
  EXPECT_TRUE(equals(x.slice(0, -100, 100, 3), {0, 3, 6}));
  EXPECT_TRUE(equals(x.slice(0, 2, INT64_MAX, INT64_MAX), {2}));
  EXPECT_TRUE(equals(x.slice(0, 5, 2), {}));
  EXPECT_TRUE(identical(counting({2, 3}).select(1, -1), vec({2, 5})));
  EXPECT_EQ(counting({2, 3})[1][0].item(), 3);
  EXPECT_TRUE(throws([&] { x.slice(0, 0, 7, 0); }, {"^slice"}));
  EXPECT_TRUE(throws([&] { x.select(0, 9); }, {"^select", "out of range", "9", "7"}));
}

TEST(View, EveryViewIsDifferentiable) {
  EXPECT_TRUE(rearranges([](In x) { return x.contiguous().view({5, -1}); }, {3, 5}));
  EXPECT_TRUE(rearranges([](In x) { return x.reshape({5, 3}); }, {3, 5}));
  EXPECT_TRUE(rearranges([](In x) { return x.flatten(1); }, {2, 3, 5}));
  EXPECT_TRUE(rearranges([](In x) { return x.permute({2, 0, 1}); }, {2, 3, 5}));
  EXPECT_TRUE(rearranges([](In x) { return x.transpose(0, 1); }, {0, 5}));
  EXPECT_TRUE(rearranges([](In x) { return x.expand({2, 3, 4}); }, {3, 1}));
  EXPECT_TRUE(rearranges([](In x) { return x.expand({0, 3}); }, {1, 3}));
  EXPECT_TRUE(rearranges([](In x) { return x.squeeze().unsqueeze(1); }, {1, 3, 1}));
  EXPECT_TRUE(rearranges([](In x) { return x.slice(1, 1, -1, 2); }, {3, 7}));
  EXPECT_TRUE(rearranges([](In x) { return x.slice(1, 3, 3); }, {3, 7}));
  EXPECT_TRUE(rearranges([](In x) { return x.select(1, -2); }, {3, 7}));
}

TEST(Joining, CatAndStackKeepTheOrder) {
  const Tensor a = counting({2, 2});
  const Tensor b = a + 4;
  EXPECT_TRUE(identical(cat({a, b}), counting({4, 2})));
  EXPECT_TRUE(equals(cat({a, sample({2, 0}, F32), b.slice(1, 1)}, -1), {0, 1, 5, 2, 3, 7}));
  EXPECT_TRUE(identical(stack({a, b}), counting({2, 2, 2})));
  EXPECT_TRUE(equals(stack({a, b}, -1), {0, 4, 1, 5, 2, 6, 3, 7}));
  EXPECT_TRUE(identical(stack({a[0][0], a[0][1]}), vec({0, 1})));
  EXPECT_TRUE(identical(cat({vec({1}, I64), vec({2.5}, F16)}), vec({1, 2.5}, F16)));
}

TEST(Joining, IsDifferentiable) {
  const auto joined = [](In a, In b, In c) { return square(cat({a, b, c, a}, 1)); };
  EXPECT_TRUE(behaves({joined, sample({3, 2}), sample({3, 0}), sample({3, 5})}));
  EXPECT_TRUE(behaves({[](In a, In b) { return square(stack({a, b}, 1)); }, sample({3, 5}), sample({3, 5})}));
}

TEST(Joining, MismatchedShapesAreRefused) {
  EXPECT_TRUE(throws([] { cat({sample({2, 3}), sample({2, 4})}); }, {"^cat", "[2, 3]", "[2, 4]"}));
  EXPECT_TRUE(throws([] { stack({sample({2}), sample({3})}); }, {"^stack", "[2]", "[3]"}));
  EXPECT_TRUE(throws([] { cat({}); }, {"^cat"}));
  EXPECT_TRUE(throws([] { stack({}); }, {"^stack"}));
}

TEST(Indexing, SelectsFromEveryTypeWithBothIndexTypes) {
  for (const DType dtype : {U8, I32, I64, F16, BF16, F32, F64}) {
    for (const DType index_dtype : {I32, I64}) {
      const Tensor x = strided(counting({2, 3}, dtype));
      const Tensor index = strided(vec({2, 0, 2}, index_dtype));
      EXPECT_TRUE(identical(x.index_select(1, index).flatten(), vec({2, 0, 2, 5, 3, 5}, dtype)));
      EXPECT_TRUE(identical(x.gather(1, index.slice(0, 1).unsqueeze(1)).flatten(), vec({0, 5}, dtype)));
    }
  }
  EXPECT_EQ(sample({2, 3}).index_select(0, ids({})).shape(), Shape({0, 3}));
}

TEST(Indexing, GatherTakesAnIndexSmallerThanItsSource) {
  const Tensor index = integers({2, 9, 3}, 0, 5);
  const Array chosen(index);
  EXPECT_TRUE(matches(counting({3, 5, 4}).gather(1, index),
                      tabulate({2, 9, 3}, [&](const Shape& i) { return 20 * i[0] + 4 * chosen(i) + i[2]; })));
  EXPECT_TRUE(rearranges([&](In x) { return x.gather(1, index); }, {3, 5, 4}));
}

TEST(Indexing, IsDifferentiableWithRepeatedAndEmptyIndices) {
  EXPECT_TRUE(rearranges([](In x) { return x.index_select(0, ids({2, 0, 2, 2})); }, {3, 5}));
  EXPECT_TRUE(rearranges([](In x) { return x.index_select(-1, ids({4, 4})); }, {3, 5}));
  EXPECT_TRUE(rearranges([](In x) { return x.index_select(1, ids({})); }, {3, 5}));
  EXPECT_TRUE(rearranges([](In x) { return embedding(ids({1, 0, 1, 2}).view({2, 2}), x); }, {3, 5}));
}

TEST(Indexing, ManyRepeatsAddUpToTheirCounts) {
  for (const int64_t width : {1, 37}) {
    const Tensor table = sample({50, width}, F32).requires_grad_();
    const Tensor index = integers({1001}, 0, 50);
    Values counts(50);
    for (const int64_t row : index.to_vector<int64_t>()) ++counts[row];
    EXPECT_TRUE(matches(grad(embedding(index, table).sum(), table),
                        tabulate({50, width}, [&](const Shape& i) { return counts[i[0]]; })));
  }
}

TEST(Indexing, ThePaddingRowIsReadButGetsNoGradient) {
  const Tensor table = counting({3, 2}).requires_grad_();
  const Tensor rows = embedding(ids({1, 2, 1}), table, 1);
  EXPECT_TRUE(equals(rows, {2, 3, 4, 5, 2, 3}));
  EXPECT_TRUE(equals(grad(rows.sum(), table), {0, 0, 0, 0, 1, 1}));
}

TEST(Indexing, AnIndexOutOfRangeIsAnErrorThatTheProcessSurvives) {
  const Tensor x = counting({13, 1});
  EXPECT_TRUE(throws([&] { values(x.index_select(0, ids({0, 47}))); },
                     {"^index_select", "out of range", "47", "13"}));
  EXPECT_TRUE(
      throws([&] { values(x.gather(0, ids({-5}).view({1, 1}))); }, {"^gather", "out of range", "-5", "13"}));
  EXPECT_TRUE(throws([&] { values(embedding(ids({13}), x)); }, {"^embedding", "out of range", "13"}));
  EXPECT_TRUE(throws([] { values(sample({0}).index_select(0, ids({0}))); }, {"out of range"}));
  EXPECT_TRUE(equals(x.index_select(0, ids({12})), {12}));
}

TEST(Indexing, IndicesOfTheWrongTypeOrShapeAreRefused) {
  const Tensor x = sample({2, 3});
  EXPECT_TRUE(throws([&] { x.index_select(0, vec({0})); }, {"^index_select", "f32"}));
  EXPECT_TRUE(throws([&] { x.index_select(0, integers({2, 2}, 0, 2)); }, {"^index_select", "[2, 2]"}));
  EXPECT_TRUE(throws([&] { x.gather(0, integers({1, 4}, 0, 2)); }, {"^gather", "[2, 3]", "[1, 4]"}));
}

TEST(Views, PermutedCopiesOfManyTilesKeepEveryElement) {
  const Tensor x = counting({37, 3, 70});
  for (const Dims& order : {Dims{2, 1, 0}, Dims{0, 2, 1}, Dims{1, 2, 0}}) {
    const Shape strides = x.permute(order).strides();
    const Tensor expected = tabulate(x.permute(order).shape(), [&](const Shape& i) {
      return static_cast<double>(i[0] * strides[0] + i[1] * strides[1] + i[2] * strides[2]);
    });
    for (const DType dtype : {F32, I32})
      EXPECT_TRUE(matches(x.to(dtype).permute(order).contiguous(), expected, 0));
    const Tensor written = zeros_like(x);
    written.permute(order).copy_(expected);
    EXPECT_TRUE(identical(written, x)) << order;
  }
}

TEST(Views, SplitAndChunkCutAlongADimAndLeaveTheRestToTheLastPart) {
  const Tensor x = counting({2, 5});
  const Tensors parts = x.split(2, -1);
  ASSERT_EQ(parts.size(), 3);
  EXPECT_TRUE(equals(parts[1], {2, 3, 7, 8}));
  EXPECT_TRUE(equals(parts[2], {4, 9}));
  EXPECT_EQ(x.split(INT64_MAX).size(), 1);
  EXPECT_EQ(x.chunk(2, 1)[0].shape(), Shape({2, 3}));
  EXPECT_EQ(x.chunk(4, 1).size(), 3);
  EXPECT_EQ(counting({0, 2}).split(3).size(), 1);
  EXPECT_EQ(counting({0, 2}).chunk(3).size(), 3);
  EXPECT_TRUE(behaves({[](In y) { return y.chunk(3, 1)[0] * y.chunk(3, 1)[2]; }, sample({2, 6})}));
  EXPECT_TRUE(throws([&] { x.split(0); }, {"^split", "0"}));
  EXPECT_TRUE(throws([&] { x.chunk(2, 2); }, {"^chunk", "[2, 5]"}));
}

TEST(Unbind, GivesViewsWithoutTheDimension) {
  const Tensor x = counting({2, 3});
  const Tensors columns = x.unbind(-1);
  ASSERT_EQ(columns.size(), 3);
  EXPECT_TRUE(identical(columns[1], vec({1, 4})));
  columns[2].fill_(9);
  EXPECT_TRUE(equals(x, {0, 1, 9, 3, 4, 9}));
  EXPECT_TRUE(identical(vec({7, 8}).unbind()[1], vec({8}).view({})));
  EXPECT_TRUE(counting({0, 2}).unbind().empty());
  EXPECT_TRUE(throws([] { sample({}).unbind(); }, {"^unbind", "0-d"}));
}

TEST(SeveralResults, EachMayBeUsedTwiceOrNotAtAll) {
  const auto mix = [](const Tensors& parts) { return parts[0] * parts[2] * parts[0]; };
  EXPECT_TRUE(behaves({[&](In x) { return mix(x.unbind(1)); }, sample({2, 4, 3})}));
  EXPECT_TRUE(behaves({[&](In x) { return mix(x.split(2, 1)); }, sample({2, 7})}));
  EXPECT_TRUE(behaves({[](In x) { return square(x.split(3).back()); }, sample({7})}));
  EXPECT_TRUE(behaves(
      {[&](In x) { return checkpoint([&](In y) { return mix(exp(y).unbind()); }, x); }, sample({3, 2})}));
}

TEST(SeveralResults, EachHasAGradientAndABackwardOfItsOwn) {
  const Tensor x = leaf({1, 2, 3});
  const Tensors parts = x.unbind();
  const Tensors gradients = grad(parts[0] * parts[2], Tensors{parts[0], x});
  EXPECT_TRUE(equals(gradients[0], {3}));
  EXPECT_TRUE(equals(gradients[1], {3, 0, 1}));
  EXPECT_TRUE(throws([&] { grad(parts[0] * 2, parts[1]); }, {"does not depend"}));
  parts[1].backward();
  (parts[2] * 5).backward();
  EXPECT_TRUE(equals(x.grad(), {0, 1, 5}));
}

TEST(SliceGradients, AddUpWhereTheyOverlapAndBesideOtherUses) {
  const auto uses = [](In x) {
    return square(x.slice(0, 0, 3)).sum() * x.sum() + x[2] * x.slice(0, 1, 4, 2).sum() + x.sum();
  };
  EXPECT_TRUE(behaves({uses, sample({4})}));
  EXPECT_TRUE(behaves({[&](In x) { return uses(exp(x)); }, sample({4})}));
}

TEST(SliceGradients, DoNotWriteIntoAGradientThatOthersShare) {
  const Tensor x = leaf({1, 2}), other = leaf({0, 0});
  const Tensor y = x * 1, z = other * 1, seed = vec({10, 20});
  const Tensor first = y[0];
  (y + z + first).backward({.gradient = seed});
  EXPECT_TRUE(equals(x.grad(), {40, 20}));
  EXPECT_TRUE(equals(other.grad(), {10, 20}));
  EXPECT_TRUE(equals(seed, {10, 20}));
}

TEST(SliceGradients, OfASixteenBitLeafAreSummedInF32) {
  const Tensor x = leaf({1, 1}, BF16);
  Tensors uses(300);
  std::ranges::generate(uses, [&] { return x[0]; });
  stack(uses).to(F32).sum().backward();
  EXPECT_TRUE(equals(x.grad(), {300, 0}));  // bf16 would stop counting at 256
}

TEST(Masking, FillsWhereTheMaskHoldsAndKeepsTheDtype) {
  const Tensor mask = vec({1, 0, 1}, Bool);
  EXPECT_TRUE(equals(masked_fill(counting({2, 3}), mask, -kInf), {-kInf, 1, -kInf, -kInf, 4, -kInf}));
  EXPECT_TRUE(identical(masked_fill(counting({3}, I32), mask, 7.0), vec({7, 1, 7}, I32)));
  EXPECT_TRUE(identical(masked_fill(mask, mask, 0), vec({0, 0, 0}, Bool)));
  EXPECT_TRUE(
      behaves({[&](In x, In value) { return masked_fill(x, mask, value); }, sample({2, 3}), sample({})}));
  EXPECT_TRUE(throws([&] { masked_fill(counting({3, 1}), mask, 0); }, {"^masked_fill", "[3, 1]"}));
  EXPECT_TRUE(throws([&] { masked_fill(counting({3}), counting({3}), 0); }, {"^masked_fill", "bool"}));
}

TEST(Masking, TrianglesFollowTheirDiagonal) {
  const Tensor x = counting({2, 3}) + 1;
  EXPECT_TRUE(equals(tril(x), {1, 0, 0, 4, 5, 0}));
  EXPECT_TRUE(equals(tril(x, -1), {0, 0, 0, 4, 0, 0}));
  EXPECT_TRUE(equals(triu(x, 1), {0, 2, 3, 0, 0, 6}));
  EXPECT_TRUE(identical(triu(ones({2, 2}, on_device(Bool))), vec({1, 1, 0, 1}, Bool).view({2, 2})));
  EXPECT_TRUE(behaves({[](In y) { return tril(y); }, sample({2, 3, 3})}));
  EXPECT_TRUE(throws([&] { tril(x[0]); }, {"^tril", "[3]"}));
}

}  // namespace
}  // namespace lockstep::test
