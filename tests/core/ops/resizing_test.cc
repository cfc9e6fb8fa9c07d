// Resizing images, and convolving signals.

#include "support/reference.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

TEST(Resizing, MatchesPyTorch) {
  using enum InterpolateMode;
  const StateDict expected = reference("resizing", F64);
  for (In x : {expected.at("x"), channels_last(expected.at("x"))}) {
    const StateDict actual{
        {"nearest", interpolate(x, {.size = Size2d(2, 9)})},
        {"nearest_scaled", interpolate(x, {.scale_factor = 1.7})},
        {"bilinear", interpolate(x, {.size = Size2d(5, 3), .mode = Bilinear})},
        {"bilinear_scaled", interpolate(x, {.scale_factor = 1.5, .mode = Bilinear})},
        {"bilinear_aligned", interpolate(x, {.size = Size2d(4, 7), .mode = Bilinear, .align_corners = true})},
        {"adaptive", adaptive_avg_pool2d(x, {2, 3})},
        {"adaptive_even", adaptive_avg_pool2d(x, {3, 1})},
        {"adaptive_global", adaptive_avg_pool2d(x, 1)}};
    for (const auto& [name, y] : actual) {
      EXPECT_TRUE(matches(y, expected.at(name), reference_tolerance(F64))) << name;
      EXPECT_TRUE(y.is_contiguous(x.is_contiguous() ? MemoryFormat::Contiguous : MemoryFormat::ChannelsLast))
          << name;
    }
  }
  EXPECT_TRUE(identical(nn::Upsample({.scale_factor = 2})(vec({7, 255}, U8).view({1, 1, 1, 2})),
                        vec({7, 7, 255, 255, 7, 7, 255, 255}, U8).view({1, 1, 2, 4})));
  EXPECT_TRUE(
      identical(interpolate(counting({1, 2, 2}), {.size = 3}), vec({0, 0, 1, 2, 2, 3}).view({1, 2, 3})));
}

TEST(Resizing, IsDifferentiable) {
  for (const Shape& shape : {Shape{2, 2, 3, 5}, Shape{0, 2, 3, 5}}) {
    EXPECT_TRUE(
        behaves({[](In x) { return square(interpolate(x, {.size = Size2d(7, 2)})); }, sample(shape)}));
    EXPECT_TRUE(behaves(
        {[](In x) { return square(interpolate(x, {.scale_factor = 2, .mode = InterpolateMode::Bilinear})); },
         positive(shape)}));
    EXPECT_TRUE(behaves({[](In x) { return square(adaptive_avg_pool2d(x, {2, 3})); }, positive(shape)}));
  }
}

TEST(Resizing, RefusesTheImpossible) {
  const Tensor x = sample({1, 2, 3, 4});
  EXPECT_TRUE(throws([&] { interpolate(x, {}); }, {"^interpolate", "scale_factor"}));
  EXPECT_TRUE(throws([&] { interpolate(x[0][0], {.scale_factor = 2}); }, {"^interpolate", "[3, 4]"}));
  for (const double factor : {0.1, kNan, 1e30})
    EXPECT_TRUE(throws([&] { interpolate(x, {.scale_factor = factor}); }, {"^interpolate", "[1, 2, 3, 4]"}));
  EXPECT_TRUE(throws([&] { adaptive_avg_pool2d(x, 0); }, {"^adaptive_avg_pool2d", "[1, 2, 3, 4]"}));
}

TEST(Signals, ConvolveAlongTheLastDimension) {
  const Tensor x = vec({1, 2, 3, 4}).view({1, 4});
  const Tensor weight = vec({1, 10}).view({1, 1, 2});
  EXPECT_TRUE(identical(conv1d(x, weight, vec({100}), {.stride = 2, .padding = 1}),
                        vec({110, 132, 104}).view({1, 3})));
  EXPECT_TRUE(equals(conv_transpose1d(x.slice(1, 2), weight, {}, {.stride = 2, .output_padding = 1}),
                     {3, 30, 4, 40, 0}));
  EXPECT_TRUE(
      behaves({[](In a, In w, In b) { return conv1d(a, w, b, {.padding = 1, .dilation = 2, .groups = 2}); },
               sample({2, 4, 6}), sample({2, 2, 3}), sample({2})}));
  EXPECT_TRUE(behaves({[](In a, In w) { return conv_transpose1d(a, w, {}, {.stride = 2, .padding = 1}); },
                       sample({2, 2, 3}), sample({2, 3, 3})}));
  EXPECT_TRUE(throws([&] { conv1d(x, x); }, {"^conv1d", "[1, 4]"}));
  nn::Conv1d layer(4, 6, 3, {.groups = 2});
  layer.to(device());
  EXPECT_EQ(layer.weight.shape(), Shape({6, 2, 3}));
  EXPECT_EQ(layer(sample({2, 4, 5}, F32)).shape(), Shape({2, 6, 3}));
}

}  // namespace
}  // namespace lockstep::test
