// The tier for Armv8.2 with the dot product: Graviton 2, Ampere Altra, Grace and later.
#pragma once

#include <arm_neon.h>

namespace moe {
inline constexpr int kLanes = 4;
// How many inputs share each weight that is loaded: what 32 registers allow, when a tile takes four.
inline constexpr int kIntegerInputs = 3;
inline constexpr int kFloatInputs = 5;
}  // namespace moe

#include "cpu/isa/vectors.h"

namespace moe {

MOE_INLINE U32 load_u8(const void* from) {
  return (U32)vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(load<uint32_t>(from))))));
}
MOE_INLINE U32 load_u16(const void* from) { return (U32)vmovl_u16(load<uint16x4_t>(from)); }
MOE_INLINE F32 load_f16(const void* from) { return (F32)vcvt_f32_f16(load<float16x4_t>(from)); }
MOE_INLINE void store_f16(void* to, F32 value) { store(to, vcvt_f16_f32((float32x4_t)value)); }
MOE_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
  return (F32)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

MOE_INLINE U32 look_up_bytes(const uint8_t* table, U32 indices) {
  return (U32)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}
MOE_INLINE U32 gather_words(const uint8_t* table, U32 indices) {
  const auto word = [&](int lane) { return load<uint32_t>(table + 4 * indices[lane]); };
  return U32{word(0), word(1), word(2), word(3)};
}

// The dot product of codes and inputs, whose members pair_dot.h explains. The instruction takes both sides as signed,
// so codes that would not fit are lowered by 128.
template <int kMax, int kZero, int kColumns>
struct Dot {
  static constexpr int kPairLimit = 2 * 127;  // nothing can overflow
  static constexpr int kLowered = kMax > 127 ? 128 : 0;
  using Sum = U32;

  static MOE_INLINE uint32_t seed(int first_halves, int second_halves) {
    return (kLowered - kZero) * (first_halves + second_halves);
  }
  static MOE_INLINE Sum start(uint32_t seed) { return U32{} + seed; }
  static MOE_INLINE Sum add(Sum sum, U32 codes, uint32_t inputs) {
    return (U32)vdotq_s32((int32x4_t)sum, (int8x16_t)(codes ^ 0x01010101u * kLowered), (int8x16_t)(U32{} + inputs));
  }
  static MOE_INLINE I32 finish(Sum sum) { return (I32)sum; }
};

}  // namespace moe
