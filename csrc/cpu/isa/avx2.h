// The tier for Haswell, Zen and later.
#pragma once

#include "cpu/isa/x86_256.h"
// After the operations that it uses.
#include "cpu/isa/pair_dot.h"

namespace moe {

// This tier's CPUs gather in microcode, or have been slowed down by it, so eight loads and seven blends are faster.
#define MOE_SLOW_GATHERS
// Returns the table's word at `index_of(lane)` in each lane.
template <int kFirst = 0, int kCount = kLanes, class IndexOfLane>
MOE_INLINE U32 pick_words(const uint8_t* table, IndexOfLane index_of) {
  if constexpr (kCount == 1) {
    return U32{} + load<uint32_t>(table + 4 * index_of(kFirst));
  } else {
    constexpr int kHalf = kCount / 2;
    const U32 lower = pick_words<kFirst, kHalf>(table, index_of);
    const U32 upper = pick_words<kFirst + kHalf, kHalf>(table, index_of);
    return (U32)_mm256_blend_epi32((__m256i)lower, (__m256i)upper, ((1 << kHalf) - 1) << (kFirst + kHalf));
  }
}

// Returns the low or the high half of a lane. Four such halves share one move out of the vector.
MOE_INLINE size_t half_of_lane(U32 halves, int lane, int half) {
  using U64 = uint64_t __attribute__((vector_size(sizeof(U32))));
  uint64_t four = ((U64)halves)[lane / 2];
  asm("" : "+r"(four));
  return four >> (lane % 2 * 32 + half * 16) & 0xffff;
}

}  // namespace moe
