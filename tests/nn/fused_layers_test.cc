// Each fused layer against its plain equivalent, and what the plain ones fuse by themselves.

#include "support/support.h"

namespace lockstep::test {
namespace {

using Layer = std::function<Tensor(const Tensors&)>;

/// The value and all gradients of `fused`, under autocast to `precision`, are those of `plain` in f64.
Verdict agree(const Layer& fused, const Layer& plain, const Tensors& inputs, DType precision) {
  Tensors wide;
  Tensors given;
  for (In x : inputs) {
    wide.push_back(x.to(BF16).to(F64).requires_grad_());
    given.push_back(wide.back().detach().to(precision == F64 ? F64 : F32).requires_grad_());
  }
  const Tensor expected = plain(wide);
  const Tensor seed = sample(expected.shape(), BF16);
  const amp::Autocast autocast(precision == F64 ? F32 : precision);
  const Tensor actual = fused(given);
  const double limit = 2 * tolerance(precision);
  if (Verdict verdict = within(limit, actual, expected); !verdict) return verdict;
  const Tensors wanted = grad(expected, wide, {.grad_output = seed.to(F64)});
  const Tensors got = grad(actual, given, {.grad_output = seed.to(actual.dtype())});
  for (size_t i = 0; i < got.size(); ++i) {
    if (Verdict verdict = within(limit, got[i], wanted[i]); !verdict) return verdict << ", in gradient " << i;
  }
  return testing::AssertionSuccess();
}

int64_t calls_in(const Profiler& profiler, const std::string& op) {
  int64_t calls = 0;
  for (const OpProfile& each : profiler.ops()) calls += each.name == op ? each.calls : 0;
  return calls;
}

TEST(AddNorm, IsASumAndItsNorm) {
  for (const int64_t width : {5, 16, 520, 4100}) {
    for (const bool centred : {true, false}) {
      const auto result = [](In output, In sum) { return cat({output.to(sum.dtype()), sum}); };
      const Layer fused = [&](const Tensors& in) {
        const Tensor branch = in[1].dtype() == F64 ? in[1] : in[1].to(BF16).to(F32);
        const auto [output, sum] = centred ? add_layer_norm(in[0], branch, width, in[2], in[2])
                                           : add_rms_norm(in[0], in[1], width, in[2], 1e-5);
        return result(output, sum);
      };
      const Layer plain = [&](const Tensors& in) {
        const Tensor sum = in[0] + in[1];
        const Tensor deviations = centred ? sum - sum.mean(1, true) : sum;
        const Tensor z = deviations * rsqrt(square(deviations).mean(1, true) + 1e-5) * in[2];
        return result(centred ? z + in[2] : z, sum);
      };
      for (const DType precision : {F64, centred ? BF16 : F32}) {
        const int64_t rows = width > 1000 ? 2 : 9;
        EXPECT_TRUE(
            agree(fused, plain, {sample({rows, width}), sample({rows, width}), sample({width})}, precision))
            << width << " in " << precision;
      }
    }
  }
}

TEST(AddNorm, HasFirstAndSecondDerivatives) {
  const auto layer = [](In x, In residual, In weight) {
    const auto [output, sum] = add_layer_norm(x, residual, 8, weight, weight);
    return output + sum;
  };
  const auto rms = [](In x, In residual, In weight) {
    return add_rms_norm(x, residual, 8, weight, 1e-5).output;
  };
  EXPECT_TRUE(behaves({layer, sample({3, 8}), sample({3, 8}), sample({8})}));
  EXPECT_TRUE(behaves({rms, sample({3, 8}), sample({3, 8}), sample({8})}));
  EXPECT_TRUE(
      throws([] { add_layer_norm(sample({3, 8}), sample({8}), 8); }, {"^add_layer_norm", "residual"}));
  EXPECT_EQ(add_rms_norm(sample({0, 8}), sample({0, 8}), 8).output.shape(), Shape({0, 8}));
}

TEST(AddNorm, UnderAutocastKeepsTheSumWideAndNarrowsTheOutput) {
  const amp::Autocast autocast(BF16);
  const auto [output, sum] = add_layer_norm(vec({256, 0, 0, 0}), vec({1, 0, 0, 0}, BF16), 4);
  EXPECT_TRUE(identical(sum, vec({257, 0, 0, 0})));
  EXPECT_EQ(output.dtype(), BF16);
}

TEST(RowNorm, AResidualBlockHasNoCastsOrSumsOfItsOwn) {
  const Layer block = [](const Tensors& in) {
    const Tensor x = in[0] + linear(in[0], in[1]);
    return x + linear(layer_norm(x, 8), in[1]);
  };
  const Tensors inputs{sample({6, 8}), sample({8, 8})};
  EXPECT_TRUE(agree(block, block, inputs, BF16));

  const amp::Autocast autocast(BF16);
  const Tensor branch = sample({6, 8}, BF16).requires_grad_();
  const Tensor weight = sample({8, 8}, BF16);
  const Tensor x = sample({6, 8}, F32) + branch;
  const Tensor seed = sample({6, 8}, F32);
  const Profiler profiler;
  const Tensor y = layer_norm(x, 8);
  linear(y, weight);
  EXPECT_EQ(calls_in(profiler, "autocast"), 0);
  grad(x + y, branch, {.grad_output = seed});
  EXPECT_EQ(calls_in(profiler, "layer_norm backward"), 1);
  EXPECT_EQ(calls_in(profiler, "add backward"), 0);
}

TEST(RowNorm, AResultThatIsWrittenIsCastAnew) {
  const amp::Autocast autocast(BF16);
  const Tensor y = layer_norm(vec({1, -1, 1, -1, 3, 3, 3, 3}).view({2, 4}), 4);
  const Tensor weight = vec({1, 0, 0, 0}).view({1, 4});
  EXPECT_TRUE(equals(linear(y[1], weight), {0}));
  y.fill_(5);
  EXPECT_TRUE(equals(linear(y, weight), {5, 5}));
}

TEST(RowNorm, ACheckpointsResultKeepsNoCopy) {
  const amp::Autocast autocast(BF16);
  const Tensor x = sample({64, 64}, F32).requires_grad_();
  const int64_t before = live_bytes();
  const Tensor y = checkpoint([](In input) { return layer_norm(input, 64); }, x);
  EXPECT_EQ(live_bytes() - before, 4 * y.numel());
}

TEST(LinearGelu, IsALinearLayerAndItsGelu) {
  for (const GeluOptions options : {GeluOptions{}, GeluOptions{GeluApproximation::Tanh}}) {
    const Layer fused = [&](const Tensors& in) { return linear_gelu(in[0], in[1], in[2], options); };
    const Layer plain = [&](const Tensors& in) { return gelu(linear(in[0], in[1], in[2]), options); };
    for (const int64_t width : {3, 264}) {
      for (const DType precision : kFloatingTypes)
        EXPECT_TRUE(agree(fused, plain, {sample({2, 5, 4}), sample({width, 4}), sample({width})}, precision))
            << precision;
    }
    EXPECT_TRUE(behaves({[&](In x, In weight, In bias) { return fused({x, weight, bias}); }, sample({3, 4}),
                         sample({8, 4}), sample({8})}));
  }
  EXPECT_TRUE(throws([] { linear_gelu(sample({3, 4}), sample({8, 5})); }, {"^linear_gelu", "[8, 5]"}));
}

TEST(LinearCrossEntropy, IsALinearLayerAndItsLossWithEveryOption) {
  for (const int64_t classes : {5, 131}) {
    const Tensor labels = where(sample({2, 3}) > 0.5, -100, integers({2, 3}, 0, classes));
    for (In target : {labels, softmax(sample({2, 3, classes}, F32), -1)}) {
      for (const Reduction reduction : {Reduction::None, Reduction::Mean, Reduction::Sum}) {
        const bool is_sum = reduction == Reduction::Sum;
        const CrossEntropyOptions options{.weight = is_sum ? Tensor() : positive({classes}, F32),
                                          .reduction = reduction,
                                          .label_smoothing = is_sum ? 0 : 0.1};
        const Layer fused = [&](const Tensors& in) {
          return linear_cross_entropy(in[0], in[1], target, options, in[2]);
        };
        const Layer plain = [&](const Tensors& in) {
          const Tensor loss =
              cross_entropy(linear(in[0], in[1], in[2]).flatten(0, 1), target.flatten(0, 1), options);
          return reduction == Reduction::None ? loss.view({2, 3}) : loss;
        };
        for (const DType precision : {F64, F16})
          EXPECT_TRUE(
              agree(fused, plain, {sample({2, 3, 4}), sample({classes, 4}), sample({classes})}, precision))
              << classes;
      }
    }
  }
}

TEST(LinearCrossEntropy, TakesClassWeightsOfAnySizeInF16) {
  const Tensor labels = integers({6}, 0, 5);
  for (const double size : {1e-9, 1e6}) {
    const CrossEntropyOptions options{.weight = positive({5}, F32) * size};
    const Layer fused = [&](const Tensors& in) {
      return linear_cross_entropy(in[0], in[1], labels, options);
    };
    const Layer plain = [&](const Tensors& in) {
      return cross_entropy(linear(in[0], in[1]), labels, options);
    };
    EXPECT_TRUE(agree(fused, plain, {sample({6, 4}), sample({5, 4})}, F16)) << size;
  }
}

TEST(LinearCrossEntropy, HasFirstAndSecondDerivatives) {
  const Tensor labels = vec({2, -100, 0}, I64);
  for (const Reduction reduction : {Reduction::None, Reduction::Mean}) {
    const auto op = [&](In x, In weight, In bias) {
      return linear_cross_entropy(x, weight, labels, {.reduction = reduction}, bias);
    };
    EXPECT_TRUE(behaves({op, sample({3, 4}), sample({5, 4}), sample({5})}));
  }
  EXPECT_TRUE(equals(linear_cross_entropy(sample({0, 4}), sample({5, 4}), integers({0}, 0, 5)), {0}));
  EXPECT_TRUE(throws([&] { linear_cross_entropy(sample({2, 4}), sample({5, 4}), labels); },
                     {"^linear_cross_entropy", "[2]"}));
  EXPECT_TRUE(throws([&] { linear_cross_entropy(sample({3, 4}), sample({2, 4}), labels).item(); },
                     {"linear_cross_entropy", "2"}));
}

TEST(LinearCrossEntropy, HoldsOnlyAPieceOfTheLogits) {
  if (device().is_cuda()) GTEST_SKIP() << "a GPU's pieces would take the emulator minutes";
  constexpr int64_t kRows = 1600;
  constexpr int64_t kClasses = 8200;
  const Tensor labels = integers({kRows}, 0, kClasses);
  const Tensors inputs{sample({kRows, 2}, F32).requires_grad_(), sample({kClasses, 2}, F32).requires_grad_(),
                       sample({kClasses}, F32).requires_grad_()};
  const int64_t before = memory_stats().live_bytes;
  reset_peak_memory_stats();
  const Tensors got = grad(linear_cross_entropy(inputs[0], inputs[1], labels, {}, inputs[2]), inputs);
  EXPECT_LT(memory_stats().peak_bytes - before, 4 * kRows * kClasses / 2);
  const Tensors wanted = grad(cross_entropy(linear(inputs[0], inputs[1], inputs[2]), labels), inputs);
  for (size_t i = 0; i < got.size(); ++i) EXPECT_TRUE(within(1e-5, got[i], wanted[i])) << i;
}

TEST(OddVocabulary, TheLossHasItsGradientAndTheResultsCanBeViewed) {
  for (const DType dtype : {F32, BF16}) {
    const Tensor logits = sample({9, 139}, dtype).requires_grad_();
    const Tensor labels = vec({0, 138, 7, 8, 130, 137, 1, 64, 65}, I64);
    const Tensor wide = logits.detach().to(F64).requires_grad_();
    const Tensor expected = -log_softmax(wide, 1).gather(1, labels.view({9, 1})).mean();
    const Tensor loss = cross_entropy(logits, labels);
    EXPECT_TRUE(matches(loss, expected));
    EXPECT_TRUE(within(tolerance(dtype), grad(loss, logits).view({-1}), grad(expected, wide).view({-1})));
  }
}

TEST(LinearGradients, AreNotRoundedTo16BitsWithAnyWeightOrLossScale) {
  for (const bool scaled : {false, true}) {
    for (const TensorOrScalar& weight :
         {TensorOrScalar(), TensorOrScalar(4), TensorOrScalar(vec({4}).view({}))}) {
      nn::Linear layer(8, 8);
      layer.to(device());
      amp::GradScaler scaler({.init_scale = 4, .enabled = scaled});
      const amp::Autocast autocast(BF16);
      scaler.backward(layer(ones({257, 8}, on_device())).sum(), {.weight = weight});
      EXPECT_TRUE(equals(layer.weight.grad(), Values(64, 257))) << scaled;
      EXPECT_TRUE(equals(layer.bias.grad(), Values(8, 257))) << scaled;
    }
  }
}

TEST(TallInputs, TheirColumnsAreSummedInSeveralParts) {
  constexpr int64_t kRows = 12400;
  for (const DType dtype : {F32, F16, BF16}) {
    const Tensor x = counting({8}).to(dtype).expand({kRows, 8}).contiguous();
    EXPECT_TRUE(equals(x.mean(0), {0, 1, 2, 3, 4, 5, 6, 7})) << dtype;
  }
  const Layer fused = [](const Tensors& in) { return linear_gelu(in[0], in[1], in[2]); };
  const Layer plain = [](const Tensors& in) { return gelu(linear(in[0], in[1], in[2])); };
  for (const auto& [rows, width, precision] :
       {std::tuple{1100, 33, F64}, {1100, 33, F32}, {1100, 128, F32}, {1100, 256, BF16}})
    EXPECT_TRUE(agree(fused, plain, {sample({rows, 1}), sample({width, 1}), sample({width})}, precision))
        << width;
  const Layer norm = [](const Tensors& in) { return layer_norm(in[0], 512, in[1], in[1]); };
  EXPECT_TRUE(agree(norm, norm, {sample({520, 512}), sample({512})}, F32));
}

}  // namespace
}  // namespace lockstep::test
