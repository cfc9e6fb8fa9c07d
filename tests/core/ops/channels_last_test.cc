// Which ops keep the format. Their values in it are tested with each op, by `behaves`.

#include "support/support.h"

namespace lockstep::test {
namespace {

constexpr MemoryFormat kLast = MemoryFormat::ChannelsLast;

TEST(ChannelsLast, IsStridesOnTheSameShapeAndValues) {
  const Tensor x = counting({2, 3, 4, 5});
  const Tensor last = x.to(kLast);
  EXPECT_EQ(last.strides(), Shape({60, 1, 15, 3}));
  EXPECT_TRUE(identical(last, x));
  EXPECT_TRUE(last.is_contiguous(kLast) && !last.is_contiguous() && !x.is_contiguous(kLast));
  EXPECT_TRUE(last.contiguous(kLast).is_same(last));
  EXPECT_TRUE(last.contiguous().is_contiguous() && last.to(MemoryFormat::Contiguous).is_contiguous());
  EXPECT_TRUE(identical(last.flatten(), x.flatten()));
  EXPECT_TRUE(identical(last.argmax(), x.argmax()));
  EXPECT_TRUE(throws([&] { last.view({2, -1}); }, {"^view", "reshape"}));
  EXPECT_FALSE(x[0].is_contiguous(kLast));
  EXPECT_TRUE(throws([&] { x[0].to(kLast); }, {"ChannelsLast", "[3, 4, 5]"}));
  EXPECT_EQ(relu(sample({0, 3, 4, 5}).to(kLast)).shape(), Shape({0, 3, 4, 5}));
}

TEST(ChannelsLast, OpsAndTheirGradientsKeepIt) {
  const Tensor weight = sample({8, 8, 3, 3}, F32);
  const Tensor channels = positive({8}, F32);
  const Tensor other = sample({2, 8, 4, 5}, F32);
  const std::vector<std::function<Tensor(In)>> ops{
      [&](In x) { return conv2d(x, weight, channels); },
      [&](In x) { return conv_transpose2d(x, weight); },
      [&](In x) { return batch_norm(x, {}, {}, channels, channels, {.training = true}); },
      [&](In x) { return batch_norm(x, channels, channels); },
      [&](In x) { return batch_norm_relu(x, other, {}, {}, {}, {}, {.training = true}); },
      [](In x) { return group_norm(x, 2); },
      [](In x) { return group_norm(x.to(F64), 2); },
      [](In x) { return max_pool2d(x, 2); },
      [](In x) { return avg_pool2d(x, 2); },
      [&](In x) { return other + gelu(x) * channels.view({8, 1, 1}); },
      [](In x) { return x.to(BF16).clone().to(Device::cpu()); },
      [](In x) { return cat({x, relu(x)}, 1); },
      [](In x) { return -x.slice(1, 2, 6); },
      [](In x) { return x * zeros_like(x); },
      [](In x) { return dropout(x); }};
  for (size_t i = 0; i < ops.size(); ++i) {
    for (const DType precision : {F32, BF16}) {
      const amp::Autocast autocast(precision);
      const Tensor x = channels_last(other).requires_grad_();
      const Tensor plain = packed(other).requires_grad_();
      manual_seed(1);
      const Tensor y = ops[i](x);
      manual_seed(1);
      const Tensor expected = ops[i](plain);
      EXPECT_TRUE(y.is_contiguous(kLast) && expected.is_contiguous()) << i;
      EXPECT_TRUE(within(tolerance(precision), y, expected)) << i;
      const Tensor seed = sample(y.shape(), y.dtype()).to(y.device());
      EXPECT_TRUE(grad(y, x, {.grad_output = seed, .retain_graph = true}).is_contiguous(kLast)) << i;
      y.backward({.gradient = seed});
      expected.backward({.gradient = seed});
      EXPECT_TRUE(x.grad().is_contiguous(kLast)) << i;
      EXPECT_TRUE(within(tolerance(precision), x.grad(), plain.grad())) << i;
    }
  }
}

TEST(ChannelsLast, APermutedArrayDoesNotOptIn) {
  const Tensor x = sample({2, 4, 4, 3}, F32).permute({0, 3, 1, 2});
  EXPECT_TRUE(x.is_contiguous(kLast));
  EXPECT_TRUE(conv2d(x, sample({2, 3, 3, 3}, F32)).is_contiguous() && relu(x).is_contiguous());
  const Profiler profiler;
  const Tensor last = x.to(kLast);
  EXPECT_TRUE(profiler.ops().empty());
  EXPECT_TRUE(relu(last).is_contiguous(kLast));
}

TEST(ChannelsLast, ItSurvivesASingleChannel) {
  const Tensor grey = sample({2, 1, 4, 4}, F32);
  const Tensor weight = sample({3, 1, 3, 3}, F32);
  EXPECT_TRUE(conv2d(grey.to(kLast) * 2, weight).is_contiguous(kLast));
  EXPECT_TRUE(conv2d(grey.to(kLast).to(MemoryFormat::Contiguous), weight).is_contiguous());
  EXPECT_TRUE(conv2d(grey, weight).is_contiguous());
}

TEST(ChannelsLast, AModuleTakesEitherFormatAndKeepsItsWeightsOrder) {
  nn::Sequential model(nn::Conv2d(3, 4, 3), nn::ReLU(), nn::Conv2d(4, 2, 1));
  const Tensor x = sample({2, 3, 5, 5}, F32);
  const Tensor expected = model(x.to(Device::cpu()));
  model.to(kLast);
  model.to(F64);
  model.to(device());
  for (In input : {x, channels_last(x)}) {
    const Tensor y = model(input.to(F64));
    EXPECT_TRUE(y.is_contiguous(kLast));
    EXPECT_TRUE(within(tolerance(F32), y, expected));
    y.sum().backward();
  }
  for (In parameter : model.parameters())
    EXPECT_TRUE(parameter.is_contiguous() && parameter.grad().is_contiguous());
  model.to(MemoryFormat::Contiguous);
  EXPECT_TRUE(model(x.to(F64)).is_contiguous());
}

struct Canvas : nn::Module {
  Tensor& pixels = parameter("pixels", channels_last(zeros({2, 3, 2, 2}, on_device())));
  Tensor& mask = buffer("mask", ones({1, 1, 2, 2}, on_device()));
};

TEST(ChannelsLast, AParameterInThatFormatIsRefusedUntilItsModuleReordersIt) {
  Canvas canvas;
  EXPECT_TRUE(
      throws([&] { optim::SGD(canvas.parameters(), {.lr = 1}).step(); }, {"pixels", "channels-last"}));
  const Tensor slope = counting({2, 3, 2, 2});
  (canvas.pixels * slope).sum().backward();
  canvas.to(MemoryFormat::Contiguous);
  (canvas.pixels * slope).sum().backward();
  optim::SGD(canvas.parameters(), {.lr = 1}).step();
  EXPECT_TRUE(identical(canvas.pixels.detach(), 0 - 2 * slope));
}

TEST(ChannelsLast, ABroadcastMaskDoesNotImposeIt) {
  Canvas canvas;
  canvas.to(kLast);
  EXPECT_TRUE((counting({2, 3, 2, 2}) + canvas.mask).is_contiguous());
}

TEST(ChannelsLast, ReductionsGiveTheSameResults) {
  const Tensor x = sample({2, 3, 4, 5});
  for (const Dims& dims : {Dims{}, Dims{0}, Dims{1}, Dims{2, 3}, Dims{0, 2, 3}, Dims{1, 3}}) {
    for (const bool keepdim : {false, true}) {
      EXPECT_TRUE(matches(channels_last(x).sum(dims, keepdim), x.sum(dims, keepdim))) << dims;
      EXPECT_TRUE(matches(channels_last(x).logsumexp(dims, keepdim), x.logsumexp(dims, keepdim))) << dims;
    }
  }
  for (int dim = 0; dim < 4; ++dim) EXPECT_TRUE(identical(channels_last(x).argmax(dim), x.argmax(dim)));
}

}  // namespace
}  // namespace lockstep::test
