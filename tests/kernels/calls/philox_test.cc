#include <array>

#include <gtest/gtest.h>

#include <lockstep/kernels/calls/random.h>

namespace lockstep::kernels {
namespace {

using Words = std::array<uint32_t, 4>;

Words philox(uint64_t counter_low, uint64_t counter_high, uint64_t key) {
  return std::to_array(Philox(counter_low, counter_high, key).words);
}

// The vectors for philox4x32 with 10 rounds that its authors publish with Random123. They list 32-bit
// words, lowest first.
TEST(Philox, GivesThePublishedKnownAnswers) {
  EXPECT_EQ(philox(0, 0, 0), (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(philox(UINT64_MAX, UINT64_MAX, UINT64_MAX),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(philox(0x85a308d3'243f6a88, 0x03707344'13198a2e, 0x299f31d0'a4093822),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

}  // namespace
}  // namespace lockstep::kernels
