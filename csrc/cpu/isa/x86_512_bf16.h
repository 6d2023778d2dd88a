// What Zen 4 and Sapphire Rapids add to VNNI: bf16 conversion, and VBMI's byte permutes.
#pragma once

#include "cpu/isa/avx512_vnni.h"

#define MOE_BYTE_PERMUTES

namespace moe {

inline constexpr __mmask64 kAllBytes = ~__mmask64{0};

// Returns the 32 values as bf16, in order and rounded to nearest. Subnormal ones become zero.
MOE_INLINE U32 to_bf16(F32 first, F32 second) { return (U32)_mm512_cvtne2ps_pbh(second, first); }

// These two look up each byte in a table of 64 or 128 bytes, and ignore the index's higher bits.
MOE_INLINE U32 look_up_64(const uint8_t* table, U32 indices) {
  return (U32)_mm512_maskz_permutexvar_epi8(kAllBytes, (__m512i)indices, load<__m512i>(table));
}
MOE_INLINE U32 look_up_128(const uint8_t* table, U32 indices) {
  return (U32)_mm512_permutex2var_epi8(load<__m512i>(table), (__m512i)indices, load<__m512i>(table + 64));
}

// Byte i of a lane gets the lane's bits from `first + i * stride` up, counted modulo 64. Bits from 32 on are arbitrary.
MOE_INLINE U32 spread_bits(U32 word, int first, int stride) {
  const uint64_t starts = 0x01010101u * first + 0x03020100u * stride;
  return (U32)_mm512_maskz_multishift_epi64_epi8(kAllBytes, _mm512_set1_epi64(starts | (starts + 0x20202020) << 32),
                                                 (__m512i)word);
}

}  // namespace moe
