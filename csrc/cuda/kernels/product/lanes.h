// The vector types and operations that codecs and activations are written in, for one GPU thread. Its vector is four
// rows, so a field of four bytes is one 16-byte load.
// As with the CPU's vectors, a cast keeps the bits and a comparison gives a mask.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <type_traits>

#include "formats/layout.h"

#define MOE_DEVICE __device__ __forceinline__
#ifndef MOE_UNROLL
#define MOE_UNROLL _Pragma("unroll")
#define MOE_ROLLED _Pragma("unroll 1")
#endif

namespace moe {

inline constexpr int kLanes = 4;

template <class To, class From>
MOE_INLINE To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// The rows that one thread works on, as a codec's vector.
template <class T>
struct alignas(16) Lanes {
  T lanes[kLanes];

  MOE_INLINE T& operator[](int lane) { return lanes[lane]; }
  MOE_INLINE T operator[](int lane) const { return lanes[lane]; }
  template <class Other>
  MOE_INLINE explicit operator Lanes<Other>() const {
    return {same_bits<Other>(lanes[0]), same_bits<Other>(lanes[1]), same_bits<Other>(lanes[2]),
            same_bits<Other>(lanes[3])};
  }
};

using F32 = Lanes<float>;
using I32 = Lanes<int32_t>;
using U32 = Lanes<uint32_t>;

#define MOE_OPERATOR(op, Result, sign)                                                       \
  template <class T>                                                                         \
  MOE_INLINE Result operator op(Lanes<T> a, Lanes<T> b) {                                    \
    return {sign(a[0] op b[0]), sign(a[1] op b[1]), sign(a[2] op b[2]), sign(a[3] op b[3])}; \
  }                                                                                          \
  template <class T>                                                                         \
  MOE_INLINE Result operator op(Lanes<T> a, std::type_identity_t<T> b) {                     \
    return a op Lanes<T>{b, b, b, b};                                                        \
  }                                                                                          \
  template <class T>                                                                         \
  MOE_INLINE Result operator op(std::type_identity_t<T> a, Lanes<T> b) {                     \
    return Lanes<T>{a, a, a, a} op b;                                                        \
  }
MOE_OPERATOR(+, Lanes<T>, )
MOE_OPERATOR(-, Lanes<T>, )
MOE_OPERATOR(*, Lanes<T>, )
MOE_OPERATOR(/, Lanes<T>, )
MOE_OPERATOR(&, Lanes<T>, )
MOE_OPERATOR(|, Lanes<T>, )
MOE_OPERATOR(^, Lanes<T>, )
MOE_OPERATOR(<<, Lanes<T>, )
MOE_OPERATOR(>>, Lanes<T>, )
MOE_OPERATOR(<, I32, -int32_t)
MOE_OPERATOR(>, I32, -int32_t)
MOE_OPERATOR(==, I32, -int32_t)
#undef MOE_OPERATOR

MOE_INLINE F32 operator-(F32 a) { return {-a[0], -a[1], -a[2], -a[3]}; }
MOE_INLINE U32 operator~(U32 a) { return a ^ 0xffffffff; }
MOE_INLINE void operator^=(U32& a, U32 b) { a = a ^ b; }

// Returns the vector of function(0) to function(3).
template <class Function>
MOE_INLINE auto each_lane(Function function) {
  return Lanes<decltype(function(0))>{function(0), function(1), function(2), function(3)};
}

template <class T>
MOE_INLINE Lanes<T> select(I32 mask, Lanes<T> if_set, Lanes<T> otherwise) {
  return each_lane([&](int lane) { return mask[lane] ? if_set[lane] : otherwise[lane]; });
}

// Returns each byte from `if_set` where the top bit of the mask's byte is set, and else from `otherwise`.
MOE_INLINE U32 choose_bytes(U32 mask, U32 if_set, U32 otherwise) {
  return otherwise ^ ((if_set ^ otherwise) & (mask >> 7 & 0x01010101) * 255);
}

MOE_INLINE F32 splat(float value) { return {value, value, value, value}; }
MOE_INLINE F32 to_float(I32 value) { return {float(value[0]), float(value[1]), float(value[2]), float(value[3])}; }
MOE_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
  return each_lane([&](int lane) { return fmaf(a[lane], b[lane], c[lane]); });
}

MOE_INLINE U32 load_u8(const void* from) {
  const uint32_t word = load<uint32_t>(from);
  return {word & 255, word >> 8 & 255, word >> 16 & 255, word >> 24};
}

MOE_INLINE U32 load_u16(const void* from) {
  const uint2 words = load<uint2>(from);
  return {words.x & 0xffff, words.x >> 16, words.y & 0xffff, words.y >> 16};
}

MOE_INLINE F32 load_f16(const void* from) {
  const U32 halves = load_u16(from);
  return each_lane([&](int lane) { return __half2float(__ushort_as_half(halves[lane])); });
}

MOE_INLINE U32 gather_words(const uint8_t* table, U32 indices) {
  return each_lane([&](int lane) { return load<uint32_t>(table + 4 * indices[lane]); });
}

// Replaces each byte of `indices` with that entry of a table of 16 bytes.
// A permute picks from eight bytes with a nibble for each, so two look up both halves and a third chooses.
MOE_INLINE U32 look_up_bytes([[maybe_unused]] const uint8_t* table, U32 indices) {
#if defined(__CUDA_ARCH__) || !defined(__CUDACC__)  // nvcc's pass for the host has no intrinsics, and never calls this
  const U32 values = load<U32>(table);
  return each_lane([&](int lane) {
    const uint32_t nibbles = __byte_perm(indices[lane] | indices[lane] >> 4, 0, 0x4420);
    const uint32_t low = nibbles & 0x7777;
    return __byte_perm(__byte_perm(values[0], values[1], low), __byte_perm(values[2], values[3], low),
                       0x3210 | (nibbles & 0x8888) >> 1);
  });
#else
  return indices;
#endif
}

}  // namespace moe

#include "common/vector_helpers.h"
