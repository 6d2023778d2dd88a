// What the tiers with 256-bit vectors share: AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

namespace moe {
inline constexpr int kLanes = 8;
// How many inputs share each weight that is loaded: what 16 registers allow beside a tile.
inline constexpr int kIntegerInputs = 4;
inline constexpr int kFloatInputs = 6;
}  // namespace moe

#include "cpu/isa/vectors.h"

namespace moe {

// Each of these loads widens one value into each lane.
MOE_INLINE U32 load_u8(const void* from) { return (U32)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
#define MOE_SIGNED_LOADS
MOE_INLINE I32 load_i8(const void* from) { return (I32)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
MOE_INLINE U32 load_u16(const void* from) { return (U32)_mm256_cvtepu16_epi32(load<__m128i>(from)); }
MOE_INLINE F32 load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
MOE_INLINE void store_f16(void* to, F32 value) { store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
MOE_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

// Replaces each byte by the entry that it indexes in a table of 16 bytes.
MOE_INLINE U32 look_up_bytes(const uint8_t* table, U32 indices) {
  return (U32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)indices);
}
// Replaces each lane by the entry that it indexes in a table of words.
MOE_INLINE U32 gather_words(const uint8_t* table, U32 indices) {
  return (U32)_mm256_i32gather_epi32((const int*)table, (__m256i)indices, 4);
}

// Multiplies unsigned codes by signed inputs, byte by byte, and adds adjacent products into 16 bits.
MOE_INLINE U16 multiply_pairs(U32 codes, U32 inputs) {
  return (U16)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
}
// Returns the sum of each lane's two signed halves.
MOE_INLINE I32 widen_pairs(U16 pairs) { return (I32)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)); }

}  // namespace moe
