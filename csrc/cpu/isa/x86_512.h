// What the tiers with 512-bit vectors share: AVX-512 F, BW, DQ and VL. One vector is a whole tile.
#pragma once

#include <immintrin.h>

namespace moe {
inline constexpr int kLanes = 16;
// How many inputs share each weight that is loaded. Each takes a general register, which run out first.
inline constexpr int kIntegerInputs = 8;
inline constexpr int kFloatInputs = 10;
}  // namespace moe

#include "cpu/isa/vectors.h"

namespace moe {

// The masked forms are the same instructions. GCC 12 warns of an uninitialized value inside the others.
inline constexpr __mmask16 kAllLanes = 0xffff;

MOE_INLINE U32 load_u8(const void* from) { return (U32)_mm512_maskz_cvtepu8_epi32(kAllLanes, load<__m128i>(from)); }
MOE_INLINE U32 load_u16(const void* from) { return (U32)_mm512_maskz_cvtepu16_epi32(kAllLanes, load<__m256i>(from)); }
MOE_INLINE F32 load_f16(const void* from) { return _mm512_maskz_cvtph_ps(kAllLanes, load<__m256i>(from)); }
MOE_INLINE void store_f16(void* to, F32 value) {
  store(to, _mm512_maskz_cvtps_ph(kAllLanes, value, _MM_FROUND_TO_NEAREST_INT));
}
MOE_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

MOE_INLINE U32 look_up_bytes(const uint8_t* table, U32 indices) {
  return (U32)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(kAllLanes, load<__m128i>(table)), (__m512i)indices);
}
MOE_INLINE U32 gather_words(const uint8_t* table, U32 indices) {
  return (U32)_mm512_mask_i32gather_epi32(__m512i{}, kAllLanes, (__m512i)indices, table, 4);
}

// Looks up each lane in a table of 2^kBits words. Up to 256 of them, this is twice as fast as a gather on Skylake.
#define MOE_WORD_PERMUTES
template <int kBits>
MOE_INLINE U32 permute_words(const uint8_t* table, U32 indices) {
  if constexpr (kBits == 5) {
    return (U32)_mm512_permutex2var_epi32(load<__m512i>(table), (__m512i)indices, load<__m512i>(table + 64));
  } else {
    const U32 lower = permute_words<kBits - 1>(table, indices);
    const U32 upper = permute_words<kBits - 1>(table + (2 << kBits), indices);
    return (indices & 1 << (kBits - 1)) != 0 ? upper : lower;
  }
}

MOE_INLINE U16 multiply_pairs(U32 codes, U32 inputs) {
  return (U16)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
}
MOE_INLINE I32 widen_pairs(U16 pairs) { return (I32)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1)); }

}  // namespace moe
