// Writing by index, masks, and rearranging.

#include "support/support.h"

namespace lockstep::test {
namespace {

TEST(ScatterOps, WriteOrAddAtTheIndices) {
  const Tensor x = vec({1, 2, 3, 4, 5, 6}).view({2, 3});
  const Tensor index = vec({2, 0, 2}, I32).view({1, 3});
  const Tensor source = vec({10, 20, 30, 40}).view({1, 4});
  for (const DType dtype : {F32, BF16, I32}) {
    EXPECT_TRUE(identical(scatter(x.to(dtype), 1, index, source.to(dtype)),
                          vec({20, 2, 30, 4, 5, 6}, dtype).view({2, 3})));
    EXPECT_TRUE(identical(scatter_add(x.to(dtype), 1, index, source.to(dtype)),
                          vec({21, 2, 43, 4, 5, 6}, dtype).view({2, 3})));
    EXPECT_TRUE(equals(index_add(x.to(dtype), 0, vec({1, 1}, I64), x.to(dtype), {.alpha = -2}),
                       {1, 2, 3, -6, -9, -12}));
  }
  EXPECT_TRUE(equals(scatter(x, 1, index, -kInf), {-kInf, 2, -kInf, 4, 5, 6}));
  EXPECT_TRUE(
      identical(scatter(vec({1, 1, 0}, Bool), 0, vec({2, 0}, I64), vec({1, 0}, Bool)), vec({0, 1, 1}, Bool)));
  EXPECT_TRUE(equals(scatter(vec({kNan, 1}), 0, vec({0, 0}, I64), vec({kInf, 7})), {7, 1}));
  EXPECT_TRUE(identical(scatter(x, 1, index.slice(1, 0, 0), source), x));
}

TEST(ScatterOps, AreDifferentiableWithRepeatedIndices) {
  const Tensor index = vec({2, 0, 2, 1, 1, 0}, I64).view({2, 3});
  EXPECT_TRUE(behaves({[&](In x, In source) { return square(scatter(x, 1, index, source)); }, sample({2, 4}),
                       sample({3, 3})}));
  EXPECT_TRUE(behaves({[&](In x, In source) { return square(scatter_add(x, 0, index, source)); },
                       positive({3, 3}), positive({2, 3})}));
  EXPECT_TRUE(
      behaves({[&](In x, In source) { return square(index_add(x, 1, index[0], source, {.alpha = 0.5})); },
               positive({2, 3, 2, 2}), positive({2, 3, 2, 2})}));
}

TEST(ScatterOps, RefuseWhatDoesNotFit) {
  const Tensor x = sample({2, 3});
  EXPECT_TRUE(throws([&] { scatter(x, 1, integers({3, 1}, 0, 1), 1); }, {"^scatter", "[3, 1]", "[2, 3]"}));
  EXPECT_TRUE(throws([&] { scatter_add(x, 1, integers({2, 2}, 0, 1), sample({2, 1})); },
                     {"^scatter_add", "[2, 2]", "[2, 1]"}));
  EXPECT_TRUE(throws([&] { scatter_add(x, 1, x, x); }, {"^scatter_add", "i64"}));
  EXPECT_TRUE(throws([&] { index_add(x, 0, vec({0}, I64), x); }, {"^index_add", "[1, 3]", "[2, 3]"}));
  EXPECT_TRUE(throws([&] { values(scatter(x, 1, integers({2, 1}, 3, 4), x)); }, {"scatter", "3"}));
  EXPECT_TRUE(throws([&] { values(one_hot(vec({5}, I64), 5)); }, {"one_hot", "5"}));
}

TEST(Masks, GiveTheirPositionsAndElements) {
  const Tensor x = vec({0, 3, 0, kNan, 0, -1}).view({2, 3});
  EXPECT_TRUE(identical(nonzero(x), vec({0, 1, 1, 0, 1, 2}, I64).view({3, 2})));
  EXPECT_EQ(nonzero(x * 0 > 1).shape(), Shape({0, 2}));
  EXPECT_EQ(nonzero(x[0][1]).shape(), Shape({1, 0}));
  EXPECT_TRUE(identical(nonzero(counting(500) >= 100).flatten(), counting(400, I64) + 100));
  const Tensor columns = vec({0, 1, 1}, Bool);
  EXPECT_TRUE(equals(masked_select(x, columns), {3, 0, 0, -1}));
  EXPECT_TRUE(behaves({[&](In a) { return square(masked_select(a, columns)); }, sample({2, 3})}));
  EXPECT_TRUE(identical(one_hot(vec({2, 0}, I32)), vec({0, 0, 1, 1, 0, 0}, I64).view({2, 3})));
  EXPECT_TRUE(throws([&] { masked_select(x, columns.slice(0, 1)); }, {"^masked_select", "[2, 3]", "[2]"}));
}

TEST(Masks, AShapeThatDependsOnValuesCannotBeCaptured) {
  if (device().is_cpu()) GTEST_SKIP() << "the CPU captures nothing";
  const std::map<std::string, std::function<Tensor(In)>> ops{
      {"nonzero", [](In x) { return nonzero(x); }},
      {"masked_select", [](In x) { return masked_select(x, x > 0); }},
      {"one_hot", [](In x) { return one_hot(x); }},
      {"repeat_interleave", [](In x) { return repeat_interleave(x, x); }}};
  for (const auto& entry : ops) {
    CudaGraph graph(device(), [&](const Tensors& inputs) { return Tensors{entry.second(inputs[0])}; });
    graph({vec({1, 2}, I64)});
    EXPECT_TRUE(throws([&] { graph({vec({1, 2}, I64)}); }, {entry.first, "CudaGraph"}));
  }
}

TEST(Rearranging, MovesTheElements) {
  const Tensor x = vec({1, 2, 3, 4, 5, 6}, I32).view({2, 3});
  EXPECT_TRUE(
      identical(pad(x, {1, -1, 0, 1}, {.value = 9}), vec({9, 1, 2, 9, 4, 5, 9, 9, 9}, I32).view({3, 3})));
  EXPECT_TRUE(equals(pad(x[0], {2, 1}, {.mode = PadMode::Reflect}), {3, 2, 1, 2, 3, 2}));
  EXPECT_TRUE(equals(pad(x[0], {2, 1}, {.mode = PadMode::Replicate}), {1, 1, 1, 2, 3, 3}));
  EXPECT_TRUE(equals(flip(x, 1), {3, 2, 1, 6, 5, 4}) && equals(flip(x, {0, 1}), {6, 5, 4, 3, 2, 1}) &&
              identical(flip(x, {}), x));
  EXPECT_TRUE(equals(roll(x, -7), {2, 3, 4, 5, 6, 1}) && equals(roll(x, {1, 1}, {0, 1}), {6, 4, 5, 3, 1, 2}));
  EXPECT_TRUE(identical(repeat(x[0], {2, 2}), vec({1, 2, 3, 1, 2, 3, 1, 2, 3, 1, 2, 3}, I32).view({2, 6})));
  EXPECT_TRUE(equals(repeat_interleave(x, 2, 0), {1, 2, 3, 1, 2, 3, 4, 5, 6, 4, 5, 6}));
  EXPECT_TRUE(equals(repeat_interleave(x, vec({0, 2, 1}, I64), 1), {2, 2, 3, 5, 5, 6}));
  for (In copy : {pad(x, {0, 0}), roll(x, 0), repeat(x, {1, 1}), repeat_interleave(x, 1)}) copy.zero_();
  EXPECT_TRUE(equals(x, {1, 2, 3, 4, 5, 6}));
}

TEST(Rearranging, IsDifferentiable) {
  const std::vector<std::function<Tensor(In)>> ops{
      [](In x) { return pad(x, {1, 2, -1, 1}, {.value = 0.5}); },
      [](In x) { return pad(x, {2, 1, 1, 1}, {.mode = PadMode::Reflect}); },
      [](In x) { return pad(x, {2, 0, 1, 3}, {.mode = PadMode::Replicate}); },
      [](In x) { return flip(x, {1, 3}); },
      [](In x) { return roll(x, {1, -1}, {2, 3}); },
      [](In x) { return repeat(x, {2, 1, 2, 1, 3}); },
      [](In x) { return repeat_interleave(x, 2, 1); },
      [](In x) { return repeat_interleave(x, vec({3, 0}, I64), 1); }};
  for (size_t i = 0; i < ops.size(); ++i)
    EXPECT_TRUE(behaves({[&](In x) { return square(ops[i](x)); }, sample({1, 2, 3, 4})})) << i;
}

TEST(Rearranging, RefusesTheImpossible) {
  const Tensor x = sample({2, 3});
  EXPECT_TRUE(throws([&] { pad(x, {1}); }, {"^pad", "[2, 3]"}));
  EXPECT_TRUE(throws([&] { pad(x, {-2, -2}); }, {"^pad", "[2, 3]"}));
  EXPECT_TRUE(throws([&] { pad(x, {3, 0}, {.mode = PadMode::Reflect}); }, {"^pad", "[2, 3]", "reflect"}));
  EXPECT_TRUE(throws([&] { flip(x, {0, 0}); }, {"^flip"}));
  EXPECT_TRUE(throws([&] { roll(x, {1, 1}, 0); }, {"^roll"}));
  EXPECT_TRUE(throws([&] { repeat(x, 2); }, {"^repeat", "[2, 3]"}));
  EXPECT_TRUE(throws([&] { repeat_interleave(x, vec({1, -1}, I64), 0); }, {"^repeat_interleave", "-1"}));
  EXPECT_TRUE(
      throws([&] { repeat_interleave(x, vec({1, 1}, I64), 1); }, {"^repeat_interleave", "[2, 3]", "[2]"}));
}

}  // namespace
}  // namespace lockstep::test
