// Converts between the caller's float types and fp32.
#pragma once

#include <algorithm>

#include "formats/layout.h"

namespace moe {

MOE_INLINE F32 load_as_floats(const uint8_t* from, Dtype type) {
  return type == Dtype::kBF16 ? as_float(load_u16(from) << 16) : type == Dtype::kF16 ? load_f16(from) : load<F32>(from);
}

// Rounds to nearest, ties to even. The result is in the high half of each lane.
MOE_INLINE U32 round_to_bf16(F32 value) {
  const U32 bits = (U32)value;
  return (value == value ? bits + 0x7fff + (bits >> 16 & 1) : U32{} + 0x7fc00000) & 0xffff0000;
}

MOE_INLINE void store_floats_as(uint8_t* to, Dtype type, F32 value) {
  using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
  if (type == Dtype::kBF16) return store(to, __builtin_convertvector(round_to_bf16(value) >> 16, Narrow));
  type == Dtype::kF16 ? store_f16(to, value) : store(to, value);
}

// Converts `count` values, `stride` elements apart, to fp32. It writes whole vectors, the last filled up with zeros.
inline void to_floats(const uint8_t* from, Dtype type, int64_t stride, int count, float* out) {
  const int64_t width = size_of(type);
  int done = 0;
  if (stride == 1) {
    for (; done + kLanes <= count; done += kLanes) store(out + done, load_as_floats(from + done * width, type));
  }
  for (; done < count; done += kLanes) {
    uint8_t gathered[sizeof(F32)] = {};
    for (int lane = 0; lane < std::min(kLanes, count - done); ++lane) {
      std::memcpy(gathered + lane * width, from + (done + lane) * stride * width, width);
    }
    store(out + done, load_as_floats(gathered, type));
  }
}

// Converts `count` values from fp32. It reads whole vectors, but writes only those values.
inline void from_floats(const float* from, int count, Dtype type, uint8_t* out) {
  const int width = size_of(type);
  int done = 0;
  for (; done + kLanes <= count; done += kLanes) store_floats_as(out + done * width, type, load<F32>(from + done));
  if (done < count) {
    uint8_t last[sizeof(F32)];
    store_floats_as(last, type, load<F32>(from + done));
    std::memcpy(out + done * width, last, (count - done) * width);
  }
}

}  // namespace moe
