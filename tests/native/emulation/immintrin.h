// Stands in for the compiler's header, so that x86 tiers run on any CPU: SIMDe, and what that lacks.
#pragma once

#ifdef __x86_64__
#include_next <immintrin.h>
#endif

#ifndef SIMDE_ENABLE_NATIVE_ALIASES  // or it is SIMDe that wants the real header
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/multishift.h>
#include <simde/x86/avx512/permutex2var.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include "amx_model.h"
#include "bf16_model.h"

namespace model {

// The tiers pass only full masks.
template <class Narrow, class From>
simde__m512i widen(From from) {
  return each<simde__m512i, uint32_t>([&](int lane) { return element<Narrow>(from, lane); });
}

inline simde__m512i gather(simde__m512i indices, const void* table, int scale) {
  return each<simde__m512i, uint32_t>([&](int lane) {
    return element<uint32_t>(static_cast<const char*>(table)[element<int32_t>(indices, lane) * scale], 0);
  });
}

inline simde__m512 from_f16(simde__m256i halves) {
  return each<simde__m512, simde__m256>(
      [&](int half) { return simde_mm256_cvtph_ps(element<simde__m128i>(halves, half)); });
}

inline simde__m256i to_f16(simde__m512 values) {
  return each<simde__m256i, simde__m128i>([&](int half) {
    return simde_mm256_cvtps_ph(element<simde__m256>(values, half), SIMDE_MM_FROUND_TO_NEAREST_INT);
  });
}

}  // namespace model

#undef _mm512_mask_i32gather_epi32
#undef _mm512_maskz_cvtps_ph
#undef _mm512_dpbf16_ps
#undef _mm512_madd_epi16  // SIMDe 0.7 gives these two the wrong parameters
#undef _mm512_maskz_multishift_epi64_epi8
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_maskz_multishift_epi64_epi8 simde_mm512_maskz_multishift_epi64_epi8
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_maskz_cvtepu8_epi32(mask, from) model::widen<uint8_t>(from)
#define _mm512_maskz_cvtepu16_epi32(mask, from) model::widen<uint16_t>(from)
#define _mm512_mask_i32gather_epi32(kept, mask, indices, table, scale) model::gather(indices, table, scale)
#define _mm512_maskz_cvtph_ps(mask, halves) model::from_f16(halves)
#define _mm512_maskz_cvtps_ph(mask, values, rounding) model::to_f16(values)
#define _mm512_cvtne2ps_pbh(high, low) model::to_bf16<simde__m512i>(high, low)
#define _mm512_dpbf16_ps model::add_bf16_pairs
#define __m512bh simde__m512i
#endif
