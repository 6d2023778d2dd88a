// Floats of 16 and 8 bits, from their definitions.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace ptx {

// A format of 16 bits, with infinities and subnormal numbers.
template <int kMantissaBits>
struct Float16 {
  static constexpr int kSign = 0x8000;
  static constexpr int kTopExponent = (1 << (15 - kMantissaBits)) - 1;
  static constexpr int kBias = kTopExponent / 2;
  static constexpr int kInfinity = kTopExponent << kMantissaBits;
  static constexpr int kNan = 0x7fff;

  static float widen(uint16_t bits) {
    if constexpr (kBias == 127) {
      return std::bit_cast<float>(uint32_t{bits} << 16);
    } else {
      const float size = magnitude_of(bits & ~kSign);
      return bits & kSign ? -size : size;
    }
  }

  // Returns the nearest number, or from a tie the even one.
  static uint16_t round(double value) {
    if (std::isnan(value)) return kNan;
    const int sign = std::signbit(value) ? kSign : 0;
    if (value == 0) return sign;
    if (std::isinf(value)) return sign | kInfinity;
    const int exponent = std::max(std::ilogb(value), 1 - kBias);
    const int64_t units = std::nearbyint(std::ldexp(std::abs(value), kMantissaBits - exponent));
    // The units include the leading one, which adds one to the exponent's field.
    const int64_t bits = (int64_t{exponent + kBias - 1} << kMantissaBits) + units;
    return sign | std::min<int64_t>(bits, kInfinity);
  }

 private:
  static float magnitude_of(int bits) {
    if (bits >= kInfinity) return bits == kInfinity ? INFINITY : NAN;
    const int exponent = bits >> kMantissaBits;
    const int mantissa = bits % (1 << kMantissaBits);
    const int units = exponent == 0 ? mantissa : mantissa + (1 << kMantissaBits);
    const float unit = std::bit_cast<float>((std::max(exponent, 1) - kBias - kMantissaBits + 127) << 23);
    return units * unit;
  }
};

using Half = Float16<10>;
using Bf16 = Float16<7>;

inline float widen_e4m3(uint8_t bits) {
  if ((bits & 0x7f) == 0x7f) return NAN;
  const int exponent = bits >> 3 & 15;
  const int mantissa = bits & 7;
  const float size = exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, exponent - 10);
  return bits & 0x80 ? -size : size;
}

inline constexpr uint32_t kTf32Bits = 0xffffe000;  // those of an fp32 number that TF32 keeps

}  // namespace ptx
