#include "support/support.h"

namespace lockstep::test {
namespace {

TEST(Rotary, TurnsEachPairByItsAngleAndLeavesTheRest) {
  // A quarter turn and a half turn.
  const Tensor cos = vec({0, -1});
  const Tensor sin = vec({1, 0});
  const Tensor x = vec({1, 2, 3, 4, 5, 6});
  EXPECT_TRUE(equals(rotary_embedding(x, cos, sin), {-3, -2, 1, -4, 5, 6}));
  EXPECT_TRUE(equals(rotary_embedding(x, cos, sin, {.interleaved = true}), {-2, 1, -3, -4, 5, 6}));
}

TEST(Rotary, AgreesWithItsFormulaOnSplitHeadsInEveryPrecision) {
  for (const bool interleaved : {false, true}) {
    for (const int64_t pairs : {3, 8, 16}) {
      const Tensor angles = sample({5, pairs}, F64, -3, 3);
      const Tensor x = sample({2, 5, 3, 32}, BF16).to(F64).transpose(1, 2);
      const Array in(x);
      const Array turn(angles);
      const Tensor expected = tabulate(x.shape(), [&](const Shape& at) {
        if (at[3] >= 2 * pairs) return in(at);
        const int64_t pair = interleaved ? at[3] / 2 : at[3] % pairs;
        const bool is_first = interleaved ? at[3] % 2 == 0 : at[3] < pairs;
        const int64_t partner = at[3] + (is_first ? 1 : -1) * (interleaved ? 1 : pairs);
        const double angle = turn({at[2], pair});
        return in(at)*std::cos(angle) +
               (is_first ? -1 : 1) * in({at[0], at[1], at[2], partner}) * std::sin(angle);
      });
      for (const DType dtype : kFloatingTypes) {
        const Tensor heads = x.transpose(1, 2).to(dtype).transpose(1, 2);
        const Tensor y = rotary_embedding(heads, cos(angles), sin(angles), {.interleaved = interleaved});
        EXPECT_TRUE(matches(y, expected)) << pairs << " in " << dtype;
        EXPECT_EQ(y.strides(), heads.strides());
      }
    }
  }
}

TEST(Rotary, HasFirstAndSecondDerivatives) {
  for (const bool interleaved : {false, true}) {
    const auto op = [=](In x, In cos, In sin) {
      return rotary_embedding(x, cos, sin, {.interleaved = interleaved});
    };
    EXPECT_TRUE(behaves({op, sample({2, 3, 6}), sample({3, 2}), sample({3, 2})}));
  }
}

TEST(Rotary, RefusesAnglesThatDoNotFit) {
  const auto refuses = [](const Shape& x, const Shape& angles) {
    return throws([&] { rotary_embedding(sample(x), sample(angles), sample(angles)); },
                  {"^rotary_embedding", "E / 2"});
  };
  EXPECT_TRUE(refuses({3, 4}, {3, 4}));
  EXPECT_TRUE(refuses({3, 5}, {3, 2}));
  EXPECT_TRUE(refuses({3, 4}, {2, 2}));
  EXPECT_EQ(rotary_embedding(sample({0, 4}), sample({2}), sample({2})).shape(), Shape({0, 4}));
}

}  // namespace
}  // namespace lockstep::test
