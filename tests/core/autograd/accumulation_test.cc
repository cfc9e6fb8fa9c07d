// What a backward adds to a gradient: with a weight on any device, after a failure, and from many slices.

#include "support/support.h"

namespace lockstep::test {
namespace {

Tensor throwing(In x) {
  return custom_op(
      "throwing", {x}, [](const Tensors& in) { return in[0]; },
      [](const BackwardContext&) -> Tensors { throw Error("no gradient today"); });
}

TEST(Accumulation, AWeightAsATensorGivesTheBitsOfTheSameNumber) {
  for (const DType precision : {F32, BF16}) {
    const Tensor ids = integers({24}, 0, 5);
    const Tensors start{sample({5, 8}, F32), sample({8, 8}, F32), sample({8}, F32)};
    const auto gradients = [&](const std::function<TensorOrScalar(int64_t)>& weight_of) {
      Tensors w;
      for (In x : start) w.push_back(x.clone().requires_grad_());
      const amp::Autocast autocast(precision);
      for (const int64_t weight : {7, 8, 9})
        square(linear(embedding(ids, w[0]), w[1], w[2])).mean().backward({.weight = weight_of(weight)});
      return cat({w[0].grad().flatten(), w[1].grad().flatten(), w[2].grad()});
    };
    const Tensor expected = gradients([](int64_t n) { return n; });
    EXPECT_TRUE(identical(gradients([](int64_t n) { return tensor(n); }), expected));
    EXPECT_TRUE(identical(gradients([](int64_t n) { return tensor(n, on_device(I64)); }), expected));
  }
}

TEST(Accumulation, AWeightAsATensorMakesNoCopyOfATablesGradient) {
  const Tensor table = zeros({4096, 16}, on_device()).requires_grad_();
  const auto backward = [&] { embedding(vec({3}, I64), table).sum().backward({.weight = vec({2})}); };
  backward();
  const int64_t before = live_bytes();
  reset_peak_memory_stats(device());
  backward();
  EXPECT_LT(memory_stats(device()).peak_bytes - before, table.numel());
}

TEST(Accumulation, AWeightOfZeroOnTheDeviceDiscardsNanInAProductFirstOrLast) {
  for (const DType dtype : {F32, F64}) {
    const Tensor w = leaf({1, 1}, dtype);
    const Tensor table = ones({1, 1}, on_device(dtype)).requires_grad_();
    for (const double weight : {0, 3, 0}) {
      const double x = weight == 0 ? kNan : 2;
      const Tensor loss =
          linear(vec({x, 2 * x}, dtype).view({1, 2}), w.view({1, 2})) + x * embedding(vec({0}, I64), table);
      loss.backward({.weight = vec({weight})});
    }
    EXPECT_TRUE(equals(w.grad(), {2, 4}));
    EXPECT_TRUE(equals(table.grad(), {2}));
  }
}

TEST(Accumulation, ABackwardThatThrowsBeforeItsFirstGradientCountsNoWeight) {
  const Tensor w = leaf({1});
  for (int i = 0; i < 3; ++i) w.sum().backward({.weight = 8});
  EXPECT_TRUE(throws([&] { throwing(w).sum().backward({.weight = 8}); }, {"no gradient today"}));
  w.sum().backward({.weight = 8});
  EXPECT_TRUE(equals(w.grad(), {1}));
}

TEST(Accumulation, ABackwardThatThrowsLaterSpoilsItsGradientsUntilTheyAreCleared) {
  for (const bool in_place : {false, true}) {
    const Tensor w = leaf({0});
    optim::SGD optimizer({w}, {.lr = 1});
    const Tensor early = throwing(w);
    EXPECT_TRUE(throws([&] { (early + 5 * w).backward(); }, {"no gradient today"}));
    const std::vector<std::string> message{"failed part of the way", "zero_grad"};
    EXPECT_TRUE(throws([&] { w.sum().backward(); }, message));
    EXPECT_TRUE(throws([&] { optim::clip_grad_norm_({w}, 1); }, message));
    EXPECT_TRUE(throws([&] { optimizer.step(); }, message));
    in_place ? void(w.grad().zero_()) : optimizer.zero_grad();
    w.sum().backward();
    optimizer.step();
    EXPECT_TRUE(equals(w, {-1}));
  }
}

TEST(Accumulation, SlicesAndGathersOfOneTensorShareOneArray) {
  const auto kernel_calls = [](const std::function<void()>& work, const std::string& op) {
    const Profiler profiler;
    work();
    int64_t calls = 0;
    for (const OpProfile& each : profiler.ops()) calls += op.empty() || each.name == op ? each.calls : 0;
    return calls;
  };
  constexpr int kRows = 20;
  const Tensor x = counting({kRows, 2}).requires_grad_();
  Tensors rows;
  for (int t = 0; t < kRows; ++t) rows.push_back(x.index_select(0, vec({1.0 * t}, I64)));
  Tensor slope;
  // One scatter each, and a single fill with zeros.
  EXPECT_EQ(kernel_calls([&] { slope = grad(stack(rows).sum(), x); }, "index_select backward"), kRows + 1);
  EXPECT_TRUE(equals(slope, Values(size_t{2} * kRows, 1)));

  // Under create_graph too: a fill and an addition of x's size for each slice would be three calls for each.
  const Tensor wide = ones({kRows, 1024}, on_device()).requires_grad_();
  rows.clear();
  for (int t = 0; t < kRows; ++t) rows.push_back(wide[t]);
  const Tensor total = square(stack(rows)).sum();
  EXPECT_LT(kernel_calls([&] { slope = grad(total, wide, {.create_graph = true}); }, ""), 2 * kRows);
  slope = grad(slope.sum(), wide);
  EXPECT_TRUE(equals(slope, Values(wide.numel(), 2)));
}

}  // namespace
}  // namespace lockstep::test
