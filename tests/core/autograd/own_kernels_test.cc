// What a kernel of the user's own needs: addresses, foreign memory, and ops with several outputs.

#include "support/support.h"

namespace lockstep::test {
namespace {

TEST(DataPtr, ChecksTheDtypeAndPointsAtTheFirstElement) {
  const Tensor x = counting({2, 3});
  EXPECT_EQ(x[1].const_data_ptr<float>(), x.const_data_ptr<float>() + 3);
  EXPECT_EQ(x.data_ptr(), x.data_ptr<float>());
  EXPECT_NE(x.to(BF16).const_data_ptr<__nv_bfloat16>(), nullptr);
  EXPECT_TRUE(throws([&] { x.data_ptr<double>(); }, {"^data_ptr", "f32", "f64"}));
  EXPECT_TRUE(throws([&] { x.to(BF16).const_data_ptr<__half>(); }, {"^const_data_ptr", "bf16"}));
  EXPECT_TRUE(throws([&] { x.expand({2, 2, 3}).data_ptr<float>(); }, {"^data_ptr", "expanded"}));
}

TEST(DataPtr, CountsAsAWriteUnlessItIsConst) {
  const Tensor weight = vec({1, 2}).view({1, 2}).requires_grad_();
  const Tensor loss = square(weight).sum();
  weight.const_data_ptr<float>();
  loss.backward({.retain_graph = true});
  const amp::Autocast autocast(BF16);
  EXPECT_TRUE(equals(linear(vec({1, 1}), weight), {3}));
  from_blob(weight.data_ptr<float>(), {1}, on_device()).fill_(5);
  EXPECT_TRUE(equals(linear(vec({1, 1}), weight), {7}));
  EXPECT_TRUE(throws([&] { loss.backward(); }, {"changed in place"}));
}

TEST(FromBlob, SharesTheMemoryAndReleasesItOnceWithItsLastView) {
  const Tensor memory = counting({6}, F64);
  double* address = memory.data_ptr<double>();
  int releases = 0;
  {
    const Tensor row =
        from_blob(address, {2, 3}, {1, 2}, [&](void* released) { releases += released == address ? 1 : 100; },
                  {.device = device()})[1];
    EXPECT_TRUE(identical(row, vec({1, 3, 5}, F64)));
    row.zero_();
    EXPECT_EQ(releases, 0);
  }
  EXPECT_EQ(releases, 1);
  EXPECT_TRUE(equals(memory, {0, 0, 2, 0, 4, 0}));
  const Tensor x =
      from_blob(static_cast<void*>(address), {3}, {.dtype = F64, .device = device(), .requires_grad = true});
  EXPECT_TRUE(equals(grad(square(x).sum(), x), {0, 0, 4}));
}

TEST(FromBlob, RefusesWhatItCannotRead) {
  std::array<float, 4> values{};
  EXPECT_TRUE(throws([&] { from_blob(values.data(), {2}, {.dtype = F64}); }, {"^from_blob", "f32", "f64"}));
  EXPECT_TRUE(throws([&] { from_blob(values.data(), {2, 2}, Shape{1}); }, {"^from_blob", "[2, 2]", "[1]"}));
  EXPECT_TRUE(throws([&] { from_blob(values.data(), {2}, Shape{-1}); }, {"^from_blob", "negative"}));
  EXPECT_TRUE(throws([] { from_blob(static_cast<float*>(nullptr), {2}); }, {"^from_blob", "null"}));
  EXPECT_TRUE(throws([] { current_stream(Device::cpu()); }, {"^current_stream"}));
}

/// The position of the largest, exp(x), and x * exp(x). Its backward uses the saved input and output.
Tensors exponentials(In x) {
  const auto forward = [](const Tensors& inputs, ForwardContext& context) {
    const Tensor y = exp(inputs[0]);
    context.save_for_backward({y, inputs[0]});
    return Tensors{inputs[0].argmax(), y, inputs[0] * y};
  };
  return custom_op("exponentials", {x}, forward, [](const BackwardContext& context) {
    EXPECT_FALSE(context.grad_outputs[0].defined());
    const Tensors& saved = context.saved_tensors;
    return Tensors{saved[0] * (context.grad_outputs[1] + context.grad_outputs[2] * (1 + saved[1]))};
  });
}

TEST(CustomOp, SeveralOutputsHaveFirstAndSecondDerivatives) {
  EXPECT_TRUE(behaves({[](In x) {
                         const Tensors all = exponentials(x);
                         return all[1] * all[2];
                       },
                       positive({2, 3})}));
  EXPECT_TRUE(behaves({[](In x) { return exponentials(x)[2]; }, positive({2, 3})}));
  EXPECT_TRUE(behaves(
      {[](In x) { return checkpoint([](In a) { return square(exponentials(a)[1]); }, x); }, positive({3})}));
  EXPECT_FALSE(exponentials(leaf({1, 2}))[0].requires_grad());
}

TEST(CustomOp, ABackwardThatTakesAnAddressRefusesASecondDerivative) {
  const Tensor x = leaf({3});
  const Tensor y = custom_op(
      "half_square", {x}, [](const Tensors& inputs) { return square(inputs[0]) / 2; },
      [](const BackwardContext& context) {
        const Tensor unseen =
            from_blob(const_cast<float*>(context.inputs[0].const_data_ptr<float>()), {1}, on_device());
        return Tensors{unseen * context.grad_output};
      });
  const Tensor slope = grad(y, x, {.create_graph = true});
  EXPECT_TRUE(equals(slope, {3}));
  EXPECT_TRUE(throws([&] { grad(slope + x, x); }, {"^half_square", "second derivative", "kernel"}));
}

TEST(CustomOp, ASavedIntermediateIsCheckedAndRefusesASecondDerivative) {
  Tensor kept;
  const auto sine = [&](In x) {
    const auto forward = [&](const Tensors& inputs, ForwardContext& context) {
      context.save_for_backward({kept = cos(inputs[0]), Tensor()});
      return Tensors{sin(inputs[0])};
    };
    return custom_op("sine", {x}, forward, [](const BackwardContext& context) {
      return Tensors{context.grad_output * context.saved_tensors[0]};
    })[0];
  };
  const Tensor x = leaf({0});
  const Tensor y = sine(x);
  const Tensor slope = grad(y, x, {.create_graph = true});
  EXPECT_TRUE(equals(slope, {1}));
  EXPECT_TRUE(throws([&] { grad(slope, x); }, {"^sine", "second derivative", "output"}));
  kept.zero_();
  EXPECT_TRUE(throws([&] { y.backward(); }, {"sine", "changed in place"}));
}

}  // namespace
}  // namespace lockstep::test
