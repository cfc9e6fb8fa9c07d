#include <cmath>
#include <limits>

#include <gtest/gtest.h>

#include <lockstep/kernels/math/half.h>

namespace lockstep::kernels {
namespace {

// The value of a non-negative bit pattern, from the definition of the format. The pattern of infinity
// gives the next power of two, which is what rounding measures against.
double value_of(int bits, int fraction_bits, int bias) {
  const int exponent = bits >> fraction_bits;
  const int fraction = bits & ((1 << fraction_bits) - 1);
  if (exponent == 0) return std::ldexp(fraction, 1 - bias - fraction_bits);
  return std::ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
}

// Checks every finite value, and the three floats around the midpoint to its successor.
template <class T>
void expect_nearest_even(int fraction_bits, int bias) {
  const int infinity = (2 * bias + 1) << fraction_bits;
  for (int bits = 0; bits < infinity; ++bits) {
    const double exact = value_of(bits, fraction_bits, bias);
    const auto value = static_cast<float>(exact);
    const auto tie = static_cast<float>((exact + value_of(bits + 1, fraction_bits, bias)) / 2);
    ASSERT_EQ(T(value).bits, bits);
    ASSERT_EQ(T(-value).bits, bits | 0x8000);
    ASSERT_EQ(static_cast<float>(T(value)), value);
    ASSERT_EQ(static_cast<float>(T(-value)), -value);
    ASSERT_EQ(T(std::nextafter(tie, 0.0F)).bits, bits);
    ASSERT_EQ(T(tie).bits, bits + bits % 2);
    ASSERT_EQ(T(std::nextafter(tie, INFINITY)).bits, bits + 1);
  }
}

template <class T>
void expect_special_values_survive() {
  EXPECT_EQ(static_cast<float>(T(INFINITY)), INFINITY);
  EXPECT_EQ(static_cast<float>(T(-std::numeric_limits<float>::max())), -INFINITY);
  // The first has its payload only in bits that are dropped, and the last would carry into the sign.
  for (uint32_t nan : {0x7f800001U, 0x7fc00000U, 0xffffffffU})
    EXPECT_TRUE(std::isnan(static_cast<float>(T(float_of(nan)))));
}

TEST(Half, RoundsToNearestEven) { expect_nearest_even<Half>(10, 15); }
TEST(Half, OverflowsToInfinityAndKeepsNaN) { expect_special_values_survive<Half>(); }
TEST(BFloat16, RoundsToNearestEven) { expect_nearest_even<BFloat16>(7, 127); }
TEST(BFloat16, OverflowsToInfinityAndKeepsNaN) { expect_special_values_survive<BFloat16>(); }

}  // namespace
}  // namespace lockstep::kernels
