#include <sstream>

#include "support/support.h"

namespace lockstep::test {
namespace {

static_assert(std::is_assignable_v<Tensor&, Tensor> && !std::is_assignable_v<Tensor, Tensor>,
              "x[0] = y would silently do nothing");

std::string printed(In x) {
  std::ostringstream out;
  out << x;
  return out.str();
}

TEST(Creation, LiteralsGetPyTorchsDefaultTypes) {
  EXPECT_EQ(tensor(2.5).dtype(), F32);
  EXPECT_EQ(tensor(2.5).dim(), 0);
  EXPECT_EQ(tensor({1, 2}).dtype(), I64);
  EXPECT_EQ(tensor({true, false}).dtype(), Bool);
  EXPECT_EQ(tensor(std::vector<double>{1}).dtype(), F64);
  EXPECT_EQ(tensor(std::vector<int32_t>{1}).dtype(), I32);
  EXPECT_EQ(tensor(std::vector<uint8_t>{1}).dtype(), U8);
  EXPECT_EQ(zeros({1}).dtype(), F32);
  EXPECT_EQ(full({1}, 3).dtype(), I64);
  EXPECT_EQ(arange(3).dtype(), I64);
  EXPECT_EQ(arange(0, 1, 0.5).dtype(), F32);
  EXPECT_TRUE(zeros({1}).device().is_cpu());
}

TEST(Creation, NestedListsAreRows) {
  const Tensor x = tensor({{0, 1, 2}, {3, 4, 5}}, on_device(I64));
  EXPECT_TRUE(identical(x, counting({2, 3}, I64)));
  EXPECT_EQ(x.strides(), Shape({3, 1}));
  EXPECT_EQ(x.size(-1), 3);
  EXPECT_EQ(x.numel(), 6);
  EXPECT_EQ(x.device(), device());
  EXPECT_TRUE(throws([] { tensor({{1, 2}, {3}}); }, {"^tensor"}));
}

TEST(Creation, ConstantsFillEveryType) {
  for (const DType dtype : kAllTypes) {
    const Tensor like = empty({37}, on_device(dtype));
    EXPECT_TRUE(identical(zeros({37}, on_device(dtype)), vec(Values(37, 0), dtype)));
    EXPECT_TRUE(identical(ones({37}, on_device(dtype)), vec(Values(37, 1), dtype)));
    EXPECT_TRUE(identical(full({37}, 7, on_device(dtype)), vec(Values(37, 7), dtype)));
    EXPECT_TRUE(identical(zeros_like(like), vec(Values(37, 0), dtype)));
    EXPECT_TRUE(identical(ones_like(like), vec(Values(37, 1), dtype)));
    EXPECT_TRUE(identical(full_like(like, 7), vec(Values(37, 7), dtype)));
    EXPECT_EQ(ones_like(like).device(), device());
    EXPECT_TRUE(equals(eye(3, on_device(dtype)), {1, 0, 0, 0, 1, 0, 0, 0, 1}));
  }
}

TEST(Creation, RangesHaveTheRightEnds) {
  EXPECT_TRUE(equals(arange(2, 9, 3, on_device(I64)), {2, 5, 8}));
  EXPECT_TRUE(equals(arange(3, 0, -1, on_device(I32)), {3, 2, 1}));
  EXPECT_TRUE(equals(arange(0, 1, 0.25, on_device()), {0, 0.25, 0.5, 0.75}));
  EXPECT_TRUE(identical(arange(0, 20001, 1, on_device(I64)), counting({20001}, I64)));
  EXPECT_EQ(arange(0).shape(), Shape({0}));
  EXPECT_TRUE(equals(linspace(-1, 1, 5, on_device()), {-1, -0.5, 0, 0.5, 1}));
  EXPECT_TRUE(equals(linspace(3, 9, 1, on_device()), {3}));
  EXPECT_TRUE(throws([] { arange(0, 1, 0); }, {"^arange"}));
}

TEST(Creation, ImpossibleSizesAreErrors) {
  EXPECT_TRUE(throws([] { zeros({2, -1}, on_device()); }, {"[2, -1]"}));
  EXPECT_TRUE(throws([] { empty({int64_t{1} << 40, int64_t{1} << 40}, on_device()); }));
  EXPECT_TRUE(throws([] { empty({1, 1, 1, 1, 1, 1, 1, 1, 1}); }, {"8"}));
  EXPECT_THROW(empty({int64_t{1} << 50}, on_device()), OutOfMemoryError);
  EXPECT_TRUE(equals(ones({1}, on_device()), {1}));
}

TEST(Tensor, HandlesShareDataAndClonesDoNot) {
  const Tensor x = vec({1, 2});
  const Tensors handles{x, x.detach(), x.clone()};
  x.fill_(5);
  EXPECT_TRUE(handles[0].is_same(x));
  EXPECT_TRUE(equals(handles[1], {5, 5}));
  EXPECT_TRUE(equals(handles[2], {1, 2}));
  EXPECT_TRUE(x.to(F32).is_same(x));
  EXPECT_TRUE(x.to(device()).is_same(x));
  EXPECT_TRUE(x.contiguous().is_same(x));
}

TEST(Tensor, ReadingConvertsAndChecksTheCount) {
  EXPECT_EQ(vec({2.75}).item(), 2.75);
  EXPECT_EQ(vec({2.75}).item<int>(), 2);
  EXPECT_EQ(vec({0, 2}).to_vector<bool>(), std::vector<bool>({false, true}));
  EXPECT_TRUE(vec({}).to_vector<float>().empty());
  EXPECT_TRUE(throws([] { vec({1, 2}).item(); }, {"^item", "[2]"}));
  EXPECT_TRUE(throws([] { vec({1}).size(1); }));
  EXPECT_TRUE(throws([] { Tensor().shape(); }, {"undefined"}));
}

TEST(Tensor, MemoryIsCountedWhileItLives) {
  synchronize(device());
  const int64_t before = memory_stats(device()).live_bytes;
  {
    const Tensor x = empty({1 << 18}, on_device());
    EXPECT_GE(memory_stats(device()).live_bytes, before + 4 * x.numel());
    EXPECT_GE(memory_stats(device()).peak_bytes, before + 4 * x.numel());
  }
  EXPECT_EQ(memory_stats(device()).live_bytes, before);
}

TEST(Cast, EveryPairOfTypesKeepsSmallIntegers) {
  for (const DType from : kAllTypes) {
    for (const DType to : kAllTypes) {
      const Tensor x = integers({3, 13}, 0, from == Bool || to == Bool ? 2 : 100, from);
      EXPECT_EQ(x.to(to).dtype(), to);
      EXPECT_TRUE(equals(x.to(to), values(x))) << from << " to " << to;
      EXPECT_TRUE(equals(strided(x).to(to), values(x))) << from << " to " << to;
    }
  }
}

TEST(Cast, SixteenBitTypesRoundToEvenAndOverflow) {
  EXPECT_TRUE(equals(vec({2049, 2051, 65519, 65520, 0x1p-24, 1e-8, kNan}).to(F16),
                     {2048, 2052, 65504, kInf, 0x1p-24, 0, kNan}));
  EXPECT_TRUE(equals(vec({257, 259, 0x1p100, -kInf, kNan}).to(BF16), {256, 260, 0x1p100, -kInf, kNan}));
  EXPECT_TRUE(equals(vec({300}, F16) * vec({300}, F16), {kInf}));
}

TEST(Cast, IntegersTruncateAndBoolsTestForZero) {
  EXPECT_TRUE(equals(vec({-1.9, 1.9}).to(I64), {-1, 1}));
  EXPECT_TRUE(equals(vec({0, 0.25, -3, kNan}).to(Bool), {0, 1, 1, 1}));
  EXPECT_TRUE(equals(vec({256}, I64).to(Bool), {1}));
}

TEST(Cast, GradientsFlowThroughCopies) {
  EXPECT_TRUE(behaves({[](In x) { return square(x.clone()); }, sample({3, 5})}));
  EXPECT_TRUE(behaves({[](In x) { return square(x.contiguous()); }, sample({3, 5})}));
  EXPECT_TRUE(
      differentiates({[](In x) { return square(x.to(Device::cpu())).to(device()); }, sample({3, 5})}));
  const Tensor x = leaf({3});
  const Tensor slope = grad(square(x.to(F16)), x, {.create_graph = true});
  EXPECT_TRUE(identical(slope, vec({6})));
  EXPECT_TRUE(identical(grad(slope, x), vec({2})));
  EXPECT_FALSE(x.to(I64).requires_grad());
}

TEST(Cast, DevicesAreNotMixedSilently) {
  if (device().is_cpu()) GTEST_SKIP() << "needs a second device";
  const Tensor x = transposed(counting({3, 5}));
  EXPECT_TRUE(x.to(Device::cpu()).device().is_cpu());
  EXPECT_TRUE(identical(x.to(Device::cpu()).to(device()), counting({3, 5})));
  EXPECT_TRUE(throws([&] { x + ones({3, 5}); }, {"cpu", "cuda"}));
  EXPECT_TRUE(throws([&] { matmul(x, ones({5, 2})); }, {"^matmul", "cpu", "cuda"}));
}

TEST(InPlace, WritesReachTheViewAndNothingElse) {
  const Tensor base = counting({3, 3});
  const Tensor column = base.select(1, 1);
  EXPECT_TRUE(column.add_(vec({10, 20, 30})).is_same(column));
  EXPECT_TRUE(equals(base, {0, 11, 2, 3, 24, 5, 6, 37, 8}));
  EXPECT_TRUE(equals(column.sub_(1), {10, 23, 36}));
  EXPECT_TRUE(equals(column.mul_(vec({2})), {20, 46, 72}));
  EXPECT_TRUE(equals(column.div_(4), {5, 11.5, 18}));
  EXPECT_TRUE(equals(column.clamp_(6, 12), {6, 11.5, 12}));
  EXPECT_TRUE(equals(column.fill_(9), {9, 9, 9}));
  column.zero_();
  EXPECT_TRUE(equals(base, {0, 0, 2, 3, 0, 5, 6, 0, 8}));
}

TEST(InPlace, CompoundAssignmentsWriteThrough) {
  const Tensor x = vec({1, 2});
  x += 3;
  x *= x;
  x -= 1;
  x /= vec({5, 4});
  EXPECT_TRUE(equals(x, {3, 6}));
}

TEST(InPlace, CopyConvertsAndBroadcasts) {
  EXPECT_TRUE(
      identical(empty({2, 2}, on_device(F16)).copy_(tensor({1, 2})).flatten(), vec({1, 2, 1, 2}, F16)));
  EXPECT_TRUE(equals(transposed(zeros({2, 2})).copy_(counting({2, 2})), {0, 1, 2, 3}));
  EXPECT_TRUE(throws([] { sample({3}).copy_(sample({2, 3})); }, {"^copy_", "[3]", "[2, 3]"}));
  EXPECT_TRUE(throws([] { sample({3}).add_(sample({2, 3})); }, {"^add_", "[3]", "[2, 3]"}));
}

TEST(InPlace, IntegersRefuseAFloatingPointResult) {
  EXPECT_TRUE(throws([] { vec({1}, I64).mul_(0.5); }, {"^mul_", "i64"}));
  EXPECT_TRUE(throws([] { vec({1}, I64).div_(2); }, {"^div_", "i64"}));
}

TEST(InPlace, ADestinationWithRepeatedElementsIsRefused) {
  EXPECT_TRUE(throws([] { vec({1}).expand({3}).add_(vec({1, 2, 3})); }, {"^add_"}));
}

TEST(InPlace, AnOverlappingSourceIsReadBeforeItIsWritten) {
  const Tensor x = counting({5000});
  x.slice(0, 1).copy_(x.slice(0, 0, -1));
  EXPECT_TRUE(matches(x, tabulate({5000}, [](const Shape& i) { return std::max<int64_t>(i[0] - 1, 0); }), 0));
  const Tensor matrix = counting({2, 2});
  EXPECT_TRUE(equals(matrix.add_(matrix.transpose(0, 1)), {0, 3, 3, 6}));
  EXPECT_TRUE(equals(matrix.sub_(matrix[0]), {0, 0, 3, 3}));
}

TEST(InPlace, AnythingThatRequiresAGradientNeedsNoGrad) {
  const Tensor w = leaf({1, 2});
  const Tensor view_without_graph = [&] {
    const NoGrad no_grad;
    return w.slice(0, 1);
  }();
  EXPECT_TRUE(throws([&] { w.add_(1); }, {"^add_", "NoGrad"}));
  EXPECT_TRUE(throws([&] { w[0].zero_(); }, {"NoGrad"}));
  EXPECT_TRUE(throws([&] { view_without_graph.fill_(0); }, {"NoGrad"}));
  EXPECT_TRUE(throws([&] { (w * 2).mul_(2); }, {"NoGrad"}));
  EXPECT_TRUE(throws([&] { vec({0, 0}).copy_(w); }, {"NoGrad"}));
  EXPECT_TRUE(throws([&] { w.normal_(); }, {"NoGrad"}));
  EXPECT_TRUE(equals(w, {1, 2}));
  w.detach().add_(1);
  const NoGrad no_grad;
  EXPECT_TRUE(equals(w.mul_(2), {4, 6}));
}

TEST(Printing, ShowsTheValues) {
  const std::string text = printed(vec({1.5, -2.25, kNan, kInf}));
  for (const char* part : {"1.5", "-2.25", "nan", "inf"})
    EXPECT_NE(text.find(part), std::string::npos) << text;
  EXPECT_NE(printed(vec({123456789012}, I64)).find("123456789012"), std::string::npos);
  EXPECT_NE(printed(vec({65}, U8)).find("65"), std::string::npos);
  EXPECT_NE(printed(sample({0, 3})).find('['), std::string::npos);
  EXPECT_NE(printed(Tensor()).find("undefined"), std::string::npos);
}

TEST(Printing, AbbreviatesBeyondAThousandValues) {
  EXPECT_EQ(printed(counting({1000}, I64)).find("..."), std::string::npos);
  const std::string text = printed(counting({100, 100}, I64));
  EXPECT_NE(text.find("..."), std::string::npos);
  EXPECT_NE(text.find("9999"), std::string::npos);
  EXPECT_EQ(text.find("5050"), std::string::npos);
}

TEST(Creation, NumbersThatAnIntegerTypeCannotHoldAreRefused) {
  EXPECT_TRUE(throws([] { full({1}, 300, {.dtype = U8}); }, {"^full", "300", "u8"}));
  EXPECT_TRUE(throws([] { vec({0}, I32).fill_(kNan); }, {"^fill_", "i32"}));
  EXPECT_TRUE(throws([] { randint(250, 257, {4}, {.dtype = U8}); }, {"^randint", "256"}));
  EXPECT_TRUE(throws([] { randperm(300, {.dtype = U8}); }, {"^randperm", "299"}));
  EXPECT_TRUE(equals(full({1}, 255, {.dtype = U8}), {255}));
}

TEST(Creation, ARangeToAFractionIsFloatingPoint) {
  EXPECT_TRUE(identical(arange(2.5), tensor({0.0, 1.0, 2.0})));
}

TEST(Tensor, TheShapeOfATemporaryOutlivesIt) {
  int64_t product = 1;
  for (const int64_t size : (counting({2, 3}) + 1).shape()) product *= size;
  EXPECT_EQ(product, 6);
}

}  // namespace
}  // namespace lockstep::test
