// Ops on sliding windows: convolutions and pooling.
#include "support/support.h"

namespace lockstep::test {
namespace {

struct Problem {
  Shape image;
  Shape weight;
  Shape features;
  Conv2dFuncOptions options = {};
  Size2d output_padding = 0;  ///< what the transposed convolution needs to get back to `image`
};

std::vector<Problem> small_problems() {
  return {
      {{2, 3, 5, 6}, {4, 3, 3, 2}, {2, 4, 3, 5}},
      {{2, 2, 6, 6}, {3, 2, 4, 4}, {2, 3, 3, 3}, {.stride = 2, .padding = 1}},
      {{1, 2, 8, 7}, {2, 2, 3, 2}, {1, 2, 4, 2}, {.stride = {2, 3}, .padding = {1, 0}}, {1, 2}},
      {{1, 2, 7, 6}, {3, 2, 3, 2}, {1, 3, 5, 7}, {.padding = {1, 2}, .dilation = {2, 3}}},
      {{2, 4, 4, 5}, {6, 2, 2, 3}, {2, 6, 3, 3}, {.groups = 2}},
      {{1, 3, 5, 5}, {3, 1, 3, 3}, {1, 3, 3, 3}, {.stride = 2, .padding = 2, .dilation = 2, .groups = 3}},
      {{2, 3, 3, 4}, {5, 3, 1, 1}, {2, 5, 3, 4}},
      {{2, 8, 4, 3}, {8, 1, 3, 2}, {2, 8, 4, 2}, {.padding = {1, 0}, .groups = 8}},
      {{2, 1, 2, 2}, {1, 1, 4, 4}, {2, 1, 1, 1}, {.padding = 1}},
  };
}

std::vector<Problem> large_problems() {
  return {
      {{3, 33, 7, 7}, {35, 33, 3, 3}, {3, 35, 3, 3}, {.stride = 2}},
      {{1, 116, 3, 4}, {70, 116, 3, 3}, {1, 70, 1, 2}},  // patches of over 1,024, and filters past one tile
      {{5, 1, 28, 28}, {8, 1, 4, 4}, {5, 8, 14, 14}, {.stride = 2, .padding = 1}},
      {{1, 2, 101, 103}, {1, 2, 3, 3}, {1, 1, 101, 103}, {.padding = 1}},
      {{2, 35, 5, 4}, {35, 1, 3, 3}, {2, 35, 3, 2}, {.stride = 2, .padding = 1, .groups = 35}, {0, 1}},
      {{1, 2, 41, 60},
       {2, 1, 3, 1},
       {1, 2, 14, 60},
       {.stride = {3, 1}, .padding = {1, 0}, .groups = 2},
       {1, 0}},  // several bands
      {{70, 2, 5, 5}, {4, 1, 3, 3}, {70, 4, 3, 3}, {.groups = 2}},
  };
}

ConvTranspose2dFuncOptions transposed_options(const Problem& p) {
  return {.stride = p.options.stride,
          .padding = p.options.padding,
          .output_padding = p.output_padding,
          .groups = p.options.groups,
          .dilation = p.options.dilation};
}

int64_t offset(const Shape& shape, int64_t a, int64_t b, int64_t c, int64_t d) {
  return ((a * shape[1] + b) * shape[2] + c) * shape[3] + d;
}

/// A convolution is a sum of terms image * weight * feature. Leaving out one factor gives the forward
/// pass, the transposed convolution or the weight's gradient.
struct Sums {
  Tensor image;
  Tensor weight;
  Tensor features;
};

Sums sums_by_loop(const Problem& p, In image, In weight, In features) {
  const Values x = values(image);
  const Values w = values(weight);
  const Values y = values(features);
  Values dx(x.size());
  Values dw(w.size());
  Values dy(y.size());
  const Conv2dFuncOptions& o = p.options;
  const Shape taps{p.weight[1], p.weight[2], p.weight[3]};
  for_each_index(p.features, [&](const Shape& f) {
    const int64_t first_channel = f[1] / (p.weight[0] / o.groups) * p.weight[1];
    const int64_t k = offset(p.features, f[0], f[1], f[2], f[3]);
    for_each_index(taps, [&](const Shape& tap) {
      const int64_t row = f[2] * o.stride.height - o.padding.height + tap[1] * o.dilation.height;
      const int64_t column = f[3] * o.stride.width - o.padding.width + tap[2] * o.dilation.width;
      if (row < 0 || row >= p.image[2] || column < 0 || column >= p.image[3]) return;
      const int64_t i = offset(p.image, f[0], first_channel + tap[0], row, column);
      const int64_t j = offset(p.weight, f[1], tap[0], tap[1], tap[2]);
      dx[i] += w[j] * y[k];
      dw[j] += x[i] * y[k];
      dy[k] += x[i] * w[j];
    });
  });
  return {tensor(dx).view(p.image), tensor(dw).view(p.weight), tensor(dy).view(p.features)};
}

void expect_loop_results(const Problem& p, DType dtype) {
  SCOPED_TRACE(testing::Message() << p.image << " with " << p.weight << " in " << dtype);
  const Tensor image = sample(p.image, dtype).requires_grad_();
  const Tensor weight = sample(p.weight, dtype).requires_grad_();
  const Tensor features = sample(p.features, dtype);
  const Sums expected = sums_by_loop(p, image, weight, features);
  const double limit = tolerance(dtype);

  for (const MemoryFormat format : {MemoryFormat::Contiguous, MemoryFormat::ChannelsLast}) {
    const Tensor output = conv2d(image.to(format), weight, {}, p.options);
    EXPECT_EQ(output.dtype(), dtype);
    EXPECT_TRUE(output.is_contiguous(format));
    EXPECT_TRUE(within(limit, output, expected.features));
    const Tensors slopes = grad(output, {image, weight}, {.grad_output = features});
    EXPECT_TRUE(within(limit, slopes[0], expected.image));
    EXPECT_TRUE(within(limit, slopes[1], expected.weight));
    EXPECT_TRUE(within(limit, conv_transpose2d(features.to(format), weight, {}, transposed_options(p)),
                       expected.image));
  }
}

TEST(Convolution, MatchesLoopsWithEveryOption) {
  for (const Problem& p : small_problems()) {
    for (const DType dtype : kFloatingTypes) expect_loop_results(p, dtype);
  }
}

TEST(Convolution, MatchesLoopsWithManyChannelsPixelsOrSamples) {
  for (const Problem& p : large_problems()) {
    for (const DType dtype : kFloatingTypes) expect_loop_results(p, dtype);
  }
}

TEST(Convolution, IsDifferentiableWithEveryOption) {
  for (const Problem& p : small_problems()) {
    const auto op = [&](In x, In weight, In bias) { return conv2d(x, weight, bias, p.options); };
    EXPECT_TRUE(behaves({op, sample(p.image), sample(p.weight), sample({p.features[1]})})) << p.image;
  }
}

TEST(Convolution, TheTransposedOneIsDifferentiableWithEveryOption) {
  for (const Problem& p : small_problems()) {
    const auto op = [&](In x, In weight, In bias) {
      return conv_transpose2d(x, weight, bias, transposed_options(p));
    };
    EXPECT_TRUE(behaves({op, sample(p.features), sample(p.weight), sample({p.image[1]})})) << p.image;
  }
}

TEST(Convolution, AddsOneBiasPerChannelAndTakesUnbatchedImages) {
  const Tensor x = counting({1, 1, 2});
  const Tensor expected = vec({10, 12, 20, 23}).view({2, 1, 2});
  EXPECT_TRUE(identical(conv2d(x, vec({2, 3}).view({2, 1, 1, 1}), vec({10, 20})), expected));
  EXPECT_TRUE(identical(conv_transpose2d(x, vec({2, 3}).view({1, 2, 1, 1}), vec({10, 20})), expected));
}

TEST(Convolution, OutputPaddingMayExceedAStrideBelowTheDilation) {
  const ConvTranspose2dFuncOptions options{.output_padding = {0, 1}, .dilation = 2};
  const auto op = [&](In x, In weight) { return conv_transpose2d(x, weight, {}, options); };
  EXPECT_TRUE(equals(op(vec({1, 2}).view({1, 1, 1, 2}), vec({3, 5}).view({1, 1, 1, 2})), {3, 6, 5, 10, 0}));
  EXPECT_TRUE(behaves({op, sample({2, 2, 3, 3}), sample({2, 3, 2, 2})}));
}

TEST(Convolution, AnEmptyBatchGivesZeroWeightGradients) {
  const auto forward = [](In x, In weight, In bias) { return conv2d(x, weight, bias); };
  const auto backward = [](In x, In weight, In bias) { return conv_transpose2d(x, weight, bias); };
  EXPECT_EQ(forward(sample({0, 2, 4, 4}), sample({3, 2, 3, 3}), {}).shape(), Shape({0, 3, 2, 2}));
  EXPECT_TRUE(behaves({forward, sample({0, 2, 4, 4}), sample({3, 2, 3, 3}), sample({3})}));
  EXPECT_TRUE(behaves({backward, sample({0, 3, 4, 4}), sample({3, 2, 3, 3}), sample({2})}));
}

TEST(Convolution, ImpossibleGeometriesAreRefused) {
  const Tensor x = sample({1, 4, 5, 5});
  const Tensor weight = sample({4, 4, 3, 3});
  EXPECT_TRUE(throws([&] { conv2d(x, sample({2, 3, 3, 3})); }, {"^conv2d", "[1, 4, 5, 5]", "[2, 3, 3, 3]"}));
  EXPECT_TRUE(throws([&] { conv2d(x, sample({2, 4, 6, 6})); }, {"^conv2d"}));
  EXPECT_TRUE(throws([&] { conv2d(x[0][0], weight); }, {"^conv2d", "[5, 5]"}));
  EXPECT_TRUE(throws([&] { conv2d(x, weight, sample({3})); }, {"^conv2d", "[3]"}));
  EXPECT_TRUE(throws([&] { conv2d(x, weight, {}, {.stride = 0}); }, {"^conv2d"}));
  EXPECT_TRUE(throws([&] { conv2d(x, weight, {}, {.padding = -1}); }, {"^conv2d"}));
  EXPECT_TRUE(throws([&] { conv2d(x, weight, {}, {.groups = 0}); }, {"^conv2d"}));
  EXPECT_TRUE(throws([&] { conv2d(x, weight, {}, {.stride = INT32_MAX, .padding = INT32_MAX}); },
                     {"^conv2d", "too many elements"}));
  EXPECT_TRUE(throws([&] { conv2d(x, sample({3, 2, 3, 3}), {}, {.groups = 2}); }, {"^conv2d"}));
  EXPECT_TRUE(throws([&] { conv2d(x.to(F32), weight); }, {"^conv2d", "f32", "f64"}));
  EXPECT_TRUE(
      throws([&] { conv_transpose2d(x, sample({3, 4, 3, 3})); }, {"^conv_transpose2d", "[3, 4, 3, 3]"}));
  EXPECT_TRUE(throws([&] { conv_transpose2d(x, weight, {}, {.output_padding = 1}); }, {"^conv_transpose2d"}));
}

TEST(Pooling, TakesTheMaximumOrAverageOfEachWindow) {
  const Tensor x = counting({3, 2, 67, 61});
  const auto corner = [](const Shape& i) { return ((i[0] * 2 + i[1]) * 67 + 2 * i[2]) * 61 + 2 * i[3]; };
  EXPECT_TRUE(
      matches(max_pool2d(x, 2), tabulate({3, 2, 33, 30}, [&](const Shape& i) { return corner(i) + 62; }), 0));
  EXPECT_TRUE(
      matches(avg_pool2d(x, 2), tabulate({3, 2, 33, 30}, [&](const Shape& i) { return corner(i) + 31; }), 0));
}

TEST(Pooling, PaddingNeverWinsButCountsInTheAverage) {
  const Tensor x = vec({-4, -8, -12, -16}).view({1, 2, 2});
  EXPECT_TRUE(identical(max_pool2d(x, 2, {.padding = 1}), x));
  EXPECT_TRUE(equals(avg_pool2d(x, 2, {.padding = 1}), {-1, -2, -3, -4}));
}

TEST(Pooling, TheFirstOfEqualMaximaGetsTheGradientAndNanWins) {
  const Tensor x = leaf({1, 5, 5, 2});
  EXPECT_TRUE(equals(grad(max_pool2d(x.view({1, 2, 2}), 2), x), {0, 1, 0, 0}));
  EXPECT_TRUE(equals(max_pool2d(vec({1, kNan, 5, 2}).view({1, 2, 2}), 2), {kNan}));
  EXPECT_TRUE(equals(max_pool2d(full({1, 2, 2}, -kInf, on_device()), 2), {-kInf}));
}

TEST(Pooling, IsDifferentiableWithOverlappingWindows) {
  const auto largest = [](In x) {
    return square(max_pool2d(x, {3, 2}, {.stride = 1, .padding = 1, .dilation = {1, 2}}));
  };
  const auto average = [](In x) { return square(avg_pool2d(x, 3, {.stride = Size2d(2, 1), .padding = 1})); };
  for (const Shape& shape : {Shape{2, 2, 5, 4}, Shape{2, 5, 4}, Shape{0, 2, 5, 4}}) {
    EXPECT_TRUE(behaves({largest, sample(shape)}));
    EXPECT_TRUE(behaves({average, sample(shape)}));
  }
}

TEST(Pooling, EveryKernelAgreesWithDoubles) {
  struct Case {
    Shape shape;
    Size2d size, stride, padding;
  };
  // Packs of channels, several stretches of planes, rows too long for those, and more taps than a byte
  // counts.
  for (const Case& c : {Case{{2, 40, 5, 7}, 3, 2, 1}, Case{{1, 3, 70, 37}, {3, 2}, {2, 1}, {1, 0}},
                        Case{{1, 1, 2, 2100}, 2, 2, 0}, Case{{1, 2, 18, 17}, 17, 1, 0}}) {
    for (const bool is_max : {true, false}) {
      // The value, the gradient, and that one's gradient by the seed.
      const auto derivatives = [&](In x, In seed) {
        const Tensor input = x.detach().requires_grad_();
        const Tensor y = is_max ? max_pool2d(input, c.size, {.stride = c.stride, .padding = c.padding})
                                : avg_pool2d(input, c.size, {.stride = c.stride, .padding = c.padding});
        const Tensor g =
            seed.flatten().slice(0, 0, y.numel()).view(y.shape()).to(x.dtype()).detach().requires_grad_();
        const Tensor dx = grad(y, input, {.grad_output = g, .create_graph = true});
        return Tensors{y, dx, grad(dx, g, {.grad_output = seed.to(x.dtype())})};
      };
      const Tensor x = sample(c.shape, BF16);
      const Tensor seed = sample(c.shape, BF16);
      const Tensors expected = derivatives(x.to(F64), seed);
      for (In input : {x, channels_last(x), channels_last(x.to(F32))}) {
        const Tensors actual = derivatives(input, seed);
        for (size_t i = 0; i < actual.size(); ++i)
          EXPECT_TRUE(matches(actual[i], expected[i])) << c.shape << is_max << i;
      }
    }
  }
}

TEST(Pooling, ImpossibleWindowsAreRefused) {
  EXPECT_TRUE(throws([] { max_pool2d(sample({1, 2, 2}), 3); }, {"^max_pool2d"}));
  EXPECT_TRUE(throws([] { max_pool2d(sample({1, 4, 4}), 2, {.padding = 2}); }, {"^max_pool2d"}));
  EXPECT_TRUE(throws([] { avg_pool2d(sample({4, 4}), 2); }, {"^avg_pool2d", "[4, 4]"}));
  EXPECT_TRUE(throws([] { avg_pool2d(sample({1, 4, 4}), 0); }, {"^avg_pool2d"}));
}

}  // namespace
}  // namespace lockstep::test
