// The fused op against its plain equivalent, and the norms' kernels for channels last and for odd sizes.

#include "support/support.h"

namespace lockstep::test {
namespace {

/// The value and gradients of `op` in `dtype` and in both formats are those of `oracle` in f64.
Verdict agrees_in_both_formats(const std::function<Tensor(const Tensors&)>& op,
                               const std::function<Tensor(const Tensors&)>& oracle, const Tensors& inputs,
                               DType dtype, double limit) {
  const Tensor seed = sample(inputs[0].shape(), BF16);
  const auto results = [&](const auto& function, DType as, Tensor (*layout)(In)) {
    Tensors leaves;
    for (In x : inputs) leaves.push_back(layout(x.to(dtype).to(as)).requires_grad_());
    const Tensor y = function(leaves);
    Tensors all = grad(y, leaves, {.grad_output = seed.to(as)});
    all.push_back(y);
    return all;
  };
  const Tensors expected = results(oracle, F64, packed);
  for (const auto layout : {packed, channels_last}) {
    const Tensors actual = results(op, dtype, layout);
    for (size_t i = 0; i < actual.size(); ++i) {
      if (Verdict verdict = within(limit, actual[i], expected[i]); !verdict)
        return verdict << ", in result " << i << (layout == packed ? "" : " with channels last");
    }
  }
  return testing::AssertionSuccess();
}

constexpr auto kTraining = [] { return BatchNormFuncOptions{.training = true}; };

TEST(BatchNormRelu, IsANormASumAndARelu) {
  for (const Shape& shape : {Shape{3, 8, 3, 3}, Shape{2, 5, 2, 3}, Shape{6, 16}}) {
    for (const DType dtype : {F32, F16, BF16}) {
      for (const bool adds : {false, true}) {
        const auto fused = [&](const Tensors& in) {
          return batch_norm_relu(in[0], adds ? in[3] : Tensor(), {}, {}, in[1], in[2], kTraining());
        };
        const auto plain = [&](const Tensors& in) {
          return relu(batch_norm(in[0], {}, {}, in[1], in[2], kTraining()) +
                      (adds ? TensorOrScalar(in[3]) : 0));
        };
        // A result that is used twice has a gradient in two parts.
        const auto twice = [](const auto& op) {
          return [&op](const Tensors& in) {
            const Tensor y = op(in);
            return y * 0.5 + y;
          };
        };
        Tensors inputs{sample(shape), sample({shape[1]}), sample({shape[1]})};
        if (adds) inputs.push_back(sample(shape));
        EXPECT_TRUE(agrees_in_both_formats(fused, plain, inputs, dtype, 2 * tolerance(dtype)))
            << shape << dtype << adds;
        EXPECT_TRUE(agrees_in_both_formats(twice(fused), twice(plain), inputs, dtype, 2 * tolerance(dtype)))
            << shape << dtype << adds;
      }
    }
  }
}

TEST(BatchNormRelu, HasFirstAndSecondDerivatives) {
  const auto op = [](In x, In residual, In weight) {
    return square(batch_norm_relu(x, residual, {}, {}, weight, weight, kTraining()));
  };
  EXPECT_TRUE(differentiates({op, sample({2, 3, 2, 2}), sample({2, 3, 2, 2}), sample({3})}));
  // In f32, where the first derivative comes from the kernels for channels last.
  const auto penalty = [&](const Tensors& in) {
    return grad(op(in[0], in[1], in[2]).sum(), in[0], {.create_graph = true});
  };
  EXPECT_TRUE(agrees_in_both_formats(
      penalty, penalty, {sample({2, 8, 2, 2}), sample({2, 8, 2, 2}), sample({8})}, F32, 2 * tolerance(F32)));
}

TEST(BatchNormRelu, TheLayerKeepsTheSameRunningStatisticsAndUsesThemInEval) {
  nn::BatchNorm2d fused(4);
  nn::BatchNorm2d plain(4);
  fused.to(device());
  plain.to(device());
  const Tensor x = channels_last(sample({3, 4, 2, 2}, F32));
  for (const bool training : {true, false}) {
    fused.train(training);
    plain.train(training);
    for (In residual : {x * 2, x.to(F64)})
      EXPECT_TRUE(matches(fused.with_relu(x, residual), relu(plain(x) + residual)));
    EXPECT_TRUE(identical(fused.state_dict(), plain.state_dict()));
  }
  EXPECT_EQ(batch_norm_relu(sample({0, 4, 2, 2}), {}, {}, {}, {}, {}, kTraining()).shape(),
            Shape({0, 4, 2, 2}));
  EXPECT_TRUE(throws([&] { fused.with_relu(x, x[0]); }, {"^batch_norm_relu", "residual"}));
  EXPECT_TRUE(isnan(batch_norm_relu(x * kNan, {}, {}, {}, {}, {}, kTraining())).all().item<bool>());
}

TEST(ImageNorms, EveryGridAgreesWithDoubles) {
  // Runs that start anywhere, several parts of rows, strips of unequal width, and channels that make no
  // packs.
  for (const Shape& shape : {Shape{3, 6, 7, 7}, Shape{2, 2, 1, 3}, Shape{2, 16, 50, 45}, Shape{2, 264, 2, 3},
                             Shape{2, 34, 3, 3}}) {
    const auto by_batch = [](const Tensors& in) {
      return batch_norm(in[0], {}, {}, in[1], in[2], kTraining());
    };
    const auto by_group = [](const Tensors& in) { return group_norm(in[0], 2, in[1], in[2]); };
    for (const DType dtype : {F32, BF16}) {
      const Tensors inputs{sample(shape) + 1, sample({shape[1]}), sample({shape[1]})};
      EXPECT_TRUE(agrees_in_both_formats(by_batch, by_batch, inputs, dtype, tolerance(dtype)))
          << shape << dtype;
      EXPECT_TRUE(agrees_in_both_formats(by_group, by_group, inputs, dtype, tolerance(dtype)))
          << shape << dtype;
    }
  }
}

TEST(ImageNorms, OneLongChannelIsSummedInSeveralParts) {
  const auto norm = [](const Tensors& in) { return batch_norm(in[0], {}, {}, in[1], in[1], kTraining()); };
  EXPECT_TRUE(
      agrees_in_both_formats(norm, norm, {sample({2, 1, 160, 160}), positive({1})}, F32, tolerance(F32)));
}

TEST(ImageNorms, ConstantAndHugeInputsAreRightWithChannelsLast) {
  const Tensor x = sample({2, 8, 3, 3}, F32);
  for (const int64_t groups : {0, 2}) {
    const auto norm = [&](In input) {
      return groups == 0 ? batch_norm(input, {}, {}, {}, {}, {.training = true, .eps = 1e-30})
                         : group_norm(input, groups, {}, {}, 1e-30);
    };
    EXPECT_TRUE(identical(norm(channels_last(full_like(x, 1234.567))), zeros_like(x)));
    EXPECT_TRUE(matches(norm(channels_last(x * 1e30)), norm(x)));
  }
}

}  // namespace
}  // namespace lockstep::test
