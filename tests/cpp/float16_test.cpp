#include "cpu/float16.h"

#include <gtest/gtest.h>

#include <limits>

namespace longwave {
namespace {

/// Around each pair of neighbouring finite values: both survive, and the midpoint goes to the even.
template <class Decode, class Encode>
void expect_nearest_even(Decode decode, Encode encode, std::uint16_t largest) {
  for (std::uint16_t bits = 0; bits < largest; ++bits) {
    const float low = decode(bits);
    const float high = decode(bits + 1);
    const float middle = low + (high - low) / 2;
    ASSERT_EQ(encode(low), bits);
    ASSERT_EQ(encode(-high), (bits + 1) | 0x8000);
    ASSERT_EQ(encode(std::nextafter(middle, low)), bits);
    ASSERT_EQ(encode(std::nextafter(middle, high)), bits + 1);
    ASSERT_EQ(encode(middle), bits + bits % 2);
  }
}

TEST(Float16, RoundsToNearestEven) { expect_nearest_even(from_float16, to_float16, 0x7bff); }

TEST(Float16, DecodesKnownValues) {
  EXPECT_EQ(from_float16(0x0001), 0x1p-24F);
  EXPECT_EQ(from_float16(0x0400), 0x1p-14F);
  EXPECT_EQ(from_float16(0xbe00), -1.5F);
  EXPECT_EQ(from_float16(0x7bff), 65504.F);
  EXPECT_EQ(from_float16(0xfc00), -INFINITY);
}

TEST(Float16, OverflowsToInfinityAndKeepsNan) {
  EXPECT_EQ(from_float16(to_float16(65519.F)), 65504.F);
  EXPECT_EQ(from_float16(to_float16(65520.F)), INFINITY);
  EXPECT_EQ(from_float16(to_float16(-1e30F)), -INFINITY);
  EXPECT_TRUE(std::isnan(from_float16(to_float16(NAN))));
}

TEST(BFloat16, RoundsToNearestEven) { expect_nearest_even(from_bfloat16, to_bfloat16, 0x7f7f); }

TEST(BFloat16, OverflowsToInfinityAndKeepsNan) {
  EXPECT_EQ(from_bfloat16(to_bfloat16(std::numeric_limits<float>::max())), INFINITY);
  EXPECT_TRUE(std::isnan(from_bfloat16(to_bfloat16(std::bit_cast<float>(0x7f800001)))));
}

}  // namespace
}  // namespace longwave
