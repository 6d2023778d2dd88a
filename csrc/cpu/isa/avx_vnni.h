// The tier for Intel's desktop cores from Alder Lake on, and its servers with efficiency cores.
#pragma once

#include "cpu/isa/x86_256.h"

namespace moe {

MOE_INLINE U32 add_quads(U32 sum, U32 codes, U32 inputs) {
  return (U32)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)inputs);
}

}  // namespace moe

#include "cpu/isa/quad_dot.h"
