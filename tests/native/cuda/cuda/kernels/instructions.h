// A model of csrc/cuda/kernels/instructions.h, from the PTX manual's tables of matrix fragments.
#pragma once

#include <cuda_runtime.h>

#include <bit>
#include <cstring>

namespace moe::gpu {

inline void* shared_memory() { return this_place().shared_memory; }

inline int32_t dot_bytes(uint32_t codes, uint32_t inputs, int32_t sum) {
  const auto product = [&](int byte) { return uint8_t(codes >> 8 * byte) * int8_t(inputs >> 8 * byte); };
  return sum + product(0) + product(1) + product(2) + product(3);
}

inline constexpr uint32_t kTf32Bits = 0xffffe000;

// To nearest, and ties away from zero.
inline uint32_t round_to_tf32(float value) {
  return value == value ? (std::bit_cast<uint32_t>(value) + 0x1000) & kTf32Bits : 0x7fffe000;
}

// C (16 x 8) += A (16 x K) * B (K x 8), where K spans kWords words of each lane's B.
template <class A, class B, class C, int kWords>
void multiply_matrices(const uint32_t* a, const uint32_t* b, C* c) {
  struct Operands {
    const uint32_t *a, *b;
    C* c;
  } own{a, b, c};
  const Collective collective = [](void* const* lanes) __attribute__((no_sanitize("address", "thread", "undefined"))) {
    constexpr int kPerWord = 4 / sizeof(A), kDepth = 4 * kWords * kPerWord;
    constexpr uint32_t kUsed = kPerWord == 1 ? kTf32Bits : ~0u;
    A rows[16][kDepth];
    B columns[8][kDepth];
    for (int lane = 0; lane < 32; ++lane) {
      const Operands& each = *static_cast<Operands*>(lanes[lane]);
      for (int word = 0; word < kWords; ++word) {
        const int group = lane >> 2, depth = (4 * word + lane % 4) * kPerWord;
        const uint32_t upper = each.a[2 * word] & kUsed, lower = each.a[2 * word + 1] & kUsed,
                       column = each.b[word] & kUsed;
        __builtin_memcpy(&rows[group][depth], &upper, 4);
        __builtin_memcpy(&rows[group + 8][depth], &lower, 4);
        __builtin_memcpy(&columns[group][depth], &column, 4);
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int index = 0; index < 4; ++index) {
        const int row = (lane >> 2) + (index < 2 ? 0 : 8), column = lane % 4 * 2 + (index & 1);
        C& result = static_cast<Operands*>(lanes[lane])->c[index];
        C sum = result;
        for (int depth = 0; depth < kDepth; ++depth) sum += rows[row][depth] * columns[column][depth];
        result = sum;
      }
    }
  };
  warp_collective(collective, &own);
}

inline void multiply_bytes_k16(const uint32_t (&a)[2], uint32_t b, int32_t (&c)[4]) {
  multiply_matrices<uint8_t, int8_t, int32_t, 1>(a, &b, c);
}

inline void multiply_bytes_k32(const uint32_t (&a)[4], const uint32_t (&b)[2], int32_t (&c)[4]) {
  multiply_matrices<uint8_t, int8_t, int32_t, 2>(a, b, c);
}

inline void multiply_tf32_k8(const uint32_t (&a)[4], const uint32_t (&b)[2], float (&c)[4]) {
  multiply_matrices<float, float, float, 2>(a, b, c);
}

}  // namespace moe::gpu
