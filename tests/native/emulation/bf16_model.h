// x86's bf16 instructions, which take subnormal numbers as zero. SIMDe's keep them.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "elements.h"

namespace model {

inline __attribute__((always_inline)) float flushed(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::bit_cast<float>(bits & 0x7f800000 ? bits : bits & 0x80000000);
}

// sums[lane] += the product of the low (0) or the high (1) halves of left[lane * left_step] and right[lane].
template <int kLeftStep>
__attribute__((noinline, optimize("O3"))) void add_products(float* __restrict sums, const uint32_t* left,
                                                            const uint32_t* right, int half) {
  for (int lane = 0; lane < 16; ++lane) {
    const float first = flushed(std::bit_cast<float>(left[lane * kLeftStep] >> 16 * half << 16));
    const float second = flushed(std::bit_cast<float>(right[lane] >> 16 * half << 16));
    sums[lane] = flushed(__builtin_fmaf(first, second, flushed(sums[lane])));
  }
}

template <class Sums, class Pairs>
Sums add_bf16_pairs(Sums sums, Pairs left, Pairs right) {
  struct Lanes {
    uint32_t words[16];
  };
  float values[16];
  std::memcpy(values, &sums, sizeof values);
  const Lanes first = element<Lanes>(left, 0), second = element<Lanes>(right, 0);
  for (const int half : {1, 0}) add_products<1>(values, first.words, second.words, half);
  return element<Sums>(values, 0);
}

template <class Result, class Floats>
Result to_bf16(Floats high, Floats low) {
  return each<Result, uint16_t>([&](int index) {
    const float value = flushed(element<float>(index < 16 ? low : high, index % 16));
    const uint32_t bits = std::bit_cast<uint32_t>(value);
    return std::isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  });
}

}  // namespace model
