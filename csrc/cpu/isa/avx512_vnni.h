// Cascade Lake, Zen 4 and later.
#pragma once

#include "cpu/isa/x86_512.h"

namespace moe {

MOE_INLINE U32 add_quads(U32 sum, U32 codes, U32 inputs) {
  return (U32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)inputs);
}

}  // namespace moe

#include "cpu/isa/quad_dot.h"
