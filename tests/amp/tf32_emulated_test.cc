// The emulator's libraries always round where TF32 is allowed, which a GPU's need not.
#include <thread>

#include "emulator/emulator.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

constexpr double kFine = 1 + 0x1p-20;  // which is 1 in TF32

using Product = std::function<Tensor(In, In)>;

class EmulatedTf32 : public testing::Test {
 protected:
  static Tensor fine() { return full({1, 1, 1, 1}, kFine, {.device = Device::cuda()}).requires_grad_(); }
  static Tensor one() { return ones({1, 1, 1, 1}, {.device = Device::cuda()}).requires_grad_(); }

  // Each multiplies two single numbers.
  const std::vector<Product> products_ = {
      [](In a, In b) { return matmul(a, b); },
      [](In a, In b) { return linear(a, b.view({1, 1})); },
      [](In a, In b) { return conv2d(a, b); },
      [](In a, In b) { return conv_transpose2d(a, b); },
      [](In a, In b) { return checkpoint([](In x, In y) { return matmul(matmul(x, y), one()); }, a, b); },
      [](In a, In b) {
        return custom_op(
            "product", {a, b}, [](const Tensors& in) { return matmul(in[0], in[1]); },
            [](const BackwardContext& context) {
              return Tensors{matmul(context.grad_output, context.inputs[1]),
                             matmul(context.inputs[0], context.grad_output)};
            });
      }};
};

TEST_F(EmulatedTf32, BackwardFollowsItsForwardWhereverItIsCalled) {
  for (size_t i = 0; i < products_.size(); ++i) {
    for (const bool allowed : {false, true}) {
      SCOPED_TRACE(testing::Message() << "product " << i << (allowed ? " with" : " without") << " TF32");
      const Tensor a = fine(), b = one();
      const amp::AllowTF32 in_forward(allowed);
      const Tensor y = products_[i](a, b);
      const amp::AllowTF32 in_backward(!allowed);
      y.sum().backward();
      EXPECT_TRUE(equals(y, {allowed ? 1 : kFine}));
      EXPECT_TRUE(equals(b.grad(), {allowed ? 1 : kFine}));
    }
  }
}

TEST_F(EmulatedTf32, SoDoesASecondDerivative) {
  for (const Product& product : products_) {
    const Tensor a = one(), b = one();
    const Tensor y = [&] {
      const amp::AllowTF32 tf32;
      return product(a, b);
    }();
    (grad(y.sum(), a, {.create_graph = true}) * kFine).sum().backward();
    EXPECT_TRUE(equals(b.grad(), {1}));
  }
}

TEST_F(EmulatedTf32, AConvolutionWithoutAPlanMakesTheSameChoice) {
  const emulator::FaultGuard guard({.no_convolution_engine = true});
  const Tensor x = fine().expand({1, 1, 1, 211});
  EXPECT_TRUE(equals(conv2d(x, one()), Values(211, kFine)));
  const amp::AllowTF32 tf32;
  EXPECT_TRUE(equals(conv2d(x, one()), Values(211, 1)));
}

TEST_F(EmulatedTf32, OtherDtypesThreadsAndTheCpuAreLeftAlone) {
  const amp::AllowTF32 tf32;
  EXPECT_TRUE(equals(matmul(fine().to(F64), one().to(F64)), {kFine}));
  EXPECT_TRUE(equals(matmul(one().to(BF16), one().to(BF16)), {1}));
  EXPECT_TRUE(equals(matmul(fine().to(Device::cpu()), one().to(Device::cpu())), {kFine}));
  std::jthread([] { EXPECT_TRUE(equals(matmul(fine(), one()), {kFine})); }).join();
}

TEST_F(EmulatedTf32, AGraphIsNotReplayedUnderTheOtherChoice) {
  CudaGraph graph(Device::cuda(), [](const Tensors& in) { return Tensors{matmul(in[0], in[1])}; });
  for (const bool allowed : {false, false, false, true, true, true, false}) {
    const amp::AllowTF32 tf32(allowed);
    EXPECT_TRUE(equals(graph({fine().detach(), one().detach()})[0], {allowed ? 1 : kFine}));
  }
  EXPECT_EQ(graph.replays(), 2);
}

}  // namespace
}  // namespace lockstep::test
