// What holds for TF32 on every device. tf32_emulated_test.cc shows where it really rounds.
#include "support/support.h"

namespace lockstep::test {
namespace {

TEST(Tf32, StaysWithinTheRoundingOfItsInputs) {
  const Tensor x = sample({8, 16, 9, 9}), filters = sample({32, 16, 3, 3}), weight = sample({64, 1296});
  const amp::AllowTF32 tf32;
  EXPECT_TRUE(within(0x1p-9, conv2d(x.to(F32), filters.to(F32)), conv2d(x, filters)));
  EXPECT_TRUE(within(0x1p-9, linear(x.flatten(1).to(F32), weight.to(F32)), linear(x.flatten(1), weight)));
}

TEST(Tf32, IsOffByDefaultAndWhereAnInnerGuardSaysSo) {
  const Tensor x = sample({8, 16, 9, 9}), filters = sample({32, 16, 3, 3}), weight = sample({64, 1296});
  const auto expect_true_fp32 = [&] {
    EXPECT_TRUE(within(1e-5, conv2d(x.to(F32), filters.to(F32)), conv2d(x, filters)));
    EXPECT_TRUE(within(1e-5, linear(x.flatten(1).to(F32), weight.to(F32)), linear(x.flatten(1), weight)));
  };
  expect_true_fp32();
  const amp::AllowTF32 outer;
  const amp::AllowTF32 inner(false);
  expect_true_fp32();
}

}  // namespace
}  // namespace lockstep::test
