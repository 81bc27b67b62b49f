#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

// The two 16-bit formats on the host, as bit patterns. Rounding is to nearest, ties to even.
namespace longwave {

/// Drops the low `count` bits. A carry out of the mantissa raises the exponent, as it should.
constexpr std::uint32_t round_off_bits(std::uint32_t bits, int count) {
  const std::uint32_t below_half = (1U << (count - 1)) - 1;
  return (bits + below_half + ((bits >> count) & 1)) >> count;
}

inline float from_bfloat16(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

inline std::uint16_t to_bfloat16(float value) {
  constexpr std::uint16_t kNan = 0x7fc0;
  return std::isnan(value) ? kNan : round_off_bits(std::bit_cast<std::uint32_t>(value), 16);
}

namespace float16 {
inline constexpr std::uint16_t kSign = 0x8000;
inline constexpr std::uint16_t kInfinity = 0x7c00;
inline constexpr std::uint16_t kNan = 0x7e00;
inline constexpr std::uint16_t kSmallestNormal = 0x0400;
inline constexpr int kDroppedBits = 23 - 10;
inline constexpr std::uint32_t kBiasDifference = (127 - 15) << 23;
}  // namespace float16

inline float from_float16(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & ~float16::kSign;
  float value = NAN;
  if (magnitude < float16::kSmallestNormal) {
    value = static_cast<float>(magnitude) * 0x1p-24F;
  } else if (magnitude < float16::kInfinity) {
    value = std::bit_cast<float>((magnitude << float16::kDroppedBits) + float16::kBiasDifference);
  } else if (magnitude == float16::kInfinity) {
    value = INFINITY;
  }
  return (bits & float16::kSign) != 0 ? -value : value;
}

inline std::uint16_t to_float16(float value) {
  const float magnitude = std::abs(value);
  std::uint32_t bits = float16::kNan;
  if (magnitude < 0x1p-14F) {
    bits = static_cast<std::uint32_t>(std::nearbyint(magnitude * 0x1p24F));
  } else if (magnitude < 0x1p16F) {
    bits = round_off_bits(std::bit_cast<std::uint32_t>(magnitude) - float16::kBiasDifference,
                          float16::kDroppedBits);
  } else if (!std::isnan(value)) {
    bits = float16::kInfinity;
  }
  return std::signbit(value) ? bits | float16::kSign : bits;
}

}  // namespace longwave
