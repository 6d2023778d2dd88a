// The tier for any little-endian 64-bit CPU. The compiler maps these vectors to SSE2 on x86-64 and to NEON on aarch64.
#pragma once

namespace moe {
inline constexpr int kLanes = 4;
inline constexpr int kIntegerInputs = 2;
inline constexpr int kFloatInputs = 3;
}  // namespace moe

#include "cpu/isa/vectors.h"

namespace moe {

using I16 = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

MOE_INLINE U32 load_u8(const void* from) { return __builtin_convertvector(load<Bytes>(from), U32); }
MOE_INLINE U32 load_u16(const void* from) { return __builtin_convertvector(load<Halves>(from), U32); }

MOE_INLINE F32 load_f16(const void* from) {
  const U32 half = load_u16(from);
  const U32 shifted = (half & 0x7fff) << 13;
  const F32 subnormal = as_float(shifted + (113 << 23)) - 0x1p-14f;
  const U32 normal = shifted >= 0x7c00 << 13 ? shifted | 0x7f800000 : shifted + (112 << 23);
  return as_float((shifted < 1 << 23 ? (U32)subnormal : normal) | (half & 0x8000) << 16);
}

MOE_INLINE void store_f16(void* to, F32 value) {
  const U32 bits = (U32)magnitude(value);
  const U32 subnormal = (U32)(magnitude(value) + 0.5f) - (126 << 23);  // the addition rounds to multiples of 2^-24
  const U32 normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const U32 special = bits > 0x7f800000 ? U32{} + 0x7e00 : U32{} + 0x7c00;
  const U32 half = bits >= 143 << 23 ? special : bits < 113 << 23 ? subnormal : normal;
  store(to, __builtin_convertvector(half | ((U32)value >> 16 & 0x8000), Halves));
}

MOE_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }

// Left out of line: where there is no byte shuffle, unrolled copies would be most of the code.
__attribute__((noinline, pure)) inline U32 look_up_bytes(const uint8_t* table, U32 indices) {
  U32 values{};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int shift = 0; shift < 32; shift += 8) values[lane] |= uint32_t{table[indices[lane] >> shift & 15]} << shift;
  }
  return values;
}

MOE_INLINE U32 gather_words(const uint8_t* table, U32 indices) {
  const auto word = [&](int lane) { return load<uint32_t>(table + 4 * indices[lane]); };
  return U32{word(0), word(1), word(2), word(3)};
}

MOE_INLINE U16 multiply_pairs(U32 codes, U32 inputs) {
  const U16 even = (U16)((I16)((U16)inputs << 8) >> 8);
  const U16 odd = (U16)((I16)inputs >> 8);
  return ((U16)codes & 0xff) * even + ((U16)codes >> 8) * odd;
}
MOE_INLINE I32 widen_pairs(U16 pairs) { return ((I32)((U32)pairs << 16) >> 16) + ((I32)pairs >> 16); }

}  // namespace moe

#include "cpu/isa/pair_dot.h"
