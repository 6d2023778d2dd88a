// A model of csrc/cuda/kernels/instructions.h, with which g++ can compile the kernels for the emulation.
// It only computes. The interpreter in tests/native/ptx runs the real file, and checks its addresses.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <bit>
#include <cstring>

namespace moe::gpu {

inline void* shared_memory() { return this_place().shared_memory; }

inline int32_t dot_bytes(uint32_t codes, uint32_t inputs, int32_t sum) {
  const auto product = [&](int byte) { return uint8_t(codes >> 8 * byte) * int8_t(inputs >> 8 * byte); };
  return sum + product(0) + product(1) + product(2) + product(3);
}

struct Bf16Bits {
  uint16_t bits;
  [[gnu::always_inline]] operator float() const { return __builtin_bit_cast(float, uint32_t{bits} << 16); }
};

inline uint32_t permute_or_spread_sign(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint32_t picked = __byte_perm(low, high, selectors);
  uint32_t bytes = 0;
  for (int index = 0; index < 4; ++index) {
    const uint32_t byte = picked >> 8 * index & 255;
    bytes |= (selectors >> 4 * index & 8 ? (byte >> 7) * 255 : byte) << 8 * index;
  }
  return bytes;
}

inline uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b) {
  const auto half = [&](int shift) {
    const uint32_t bits = std::bit_cast<uint32_t>(Bf16Bits{uint16_t(a >> shift)} * Bf16Bits{uint16_t(b >> shift)});
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16 << shift;
  };
  return half(0) | half(16);
}

// Never called, since the emulated GPU is an sm_80.
uint32_t widen_e4m3_pair(uint16_t codes);

// Reads a byte, which lets a sanitizer see the address.
inline void prefetch_to_l2(const void* line) { *static_cast<const volatile char*>(line); }

inline void start_copy(void* to_shared, const void* from) { begin_copy(to_shared, from); }
inline void end_batch_of_copies() { commit_copies(); }
template <int kLatest>
void wait_for_copies() {
  land_copies(kLatest);
}

inline void load_matrices(const void* row, uint32_t (&words)[4]) {
  struct Operands {
    const uint32_t* row;
    uint32_t* words;
  } lane_operands{static_cast<const uint32_t*>(row), words};
  const Collective collective = [](void* const* lanes) __attribute__((no_sanitize("address", "thread", "undefined"))) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        static_cast<Operands*>(lanes[lane])->words[matrix] =
            static_cast<Operands*>(lanes[8 * matrix + lane / 4])->row[lane % 4];
      }
    }
  };
  warp_collective(collective, &lane_operands);
}

inline constexpr uint32_t kTf32Bits = 0xffffe000;

// Rounds to nearest, and ties away from zero.
inline uint32_t round_to_tf32(float value) {
  return value == value ? (std::bit_cast<uint32_t>(value) + 0x1000) & kTf32Bits : 0x7fffe000;
}

// C (16 x 8) += A (16 x K) * B (K x 8), where K spans kWords words of each lane's B.
template <class A, class B, class C, int kWords>
void multiply_matrices(const uint32_t* a, const uint32_t* b, C* c) {
  struct Operands {
    const uint32_t *a, *b;
    C* c;
  } lane_operands{a, b, c};
  const Collective collective = [](void* const* lanes) __attribute__((no_sanitize("address", "thread", "undefined"))) {
    constexpr int kPerWord = 4 / sizeof(A), kDepth = 4 * kWords * kPerWord;
    constexpr uint32_t kUsed = kPerWord == 1 ? kTf32Bits : ~0u;
    A rows[16][kDepth];
    B columns[8][kDepth];
    for (int lane = 0; lane < 32; ++lane) {
      const Operands& operands = *static_cast<Operands*>(lanes[lane]);
      for (int word = 0; word < kWords; ++word) {
        const int group = lane >> 2, depth = (4 * word + lane % 4) * kPerWord;
        const uint32_t upper = operands.a[2 * word] & kUsed, lower = operands.a[2 * word + 1] & kUsed,
                       column = operands.b[word] & kUsed;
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
  warp_collective(collective, &lane_operands);
}

inline void multiply_bytes_k16(const uint32_t (&a)[2], uint32_t b, int32_t (&c)[4]) {
  multiply_matrices<uint8_t, int8_t, int32_t, 1>(a, &b, c);
}

inline void multiply_bytes_k32(const uint32_t (&a)[4], const uint32_t (&b)[2], int32_t (&c)[4]) {
  multiply_matrices<uint8_t, int8_t, int32_t, 2>(a, b, c);
}

inline void multiply_signed_k16(const uint32_t (&a)[2], uint32_t b, const int32_t (&start)[4], int32_t (&c)[4]) {
  std::memcpy(c, start, sizeof c);
  multiply_matrices<int8_t, int8_t, int32_t, 1>(a, &b, c);
}

inline void multiply_signed_k32(const uint32_t (&a)[4], const uint32_t (&b)[2], const int32_t (&start)[4],
                                int32_t (&c)[4]) {
  std::memcpy(c, start, sizeof c);
  multiply_matrices<int8_t, int8_t, int32_t, 2>(a, b, c);
}

inline void multiply_bf16_k16(const uint32_t (&a)[4], const uint32_t (&b)[2], float (&c)[4]) {
  multiply_matrices<Bf16Bits, Bf16Bits, float, 2>(a, b, c);
}

inline void multiply_tf32_k8(const uint32_t (&a)[4], const uint32_t (&b)[2], float (&c)[4]) {
  multiply_matrices<float, float, float, 2>(a, b, c);
}

}  // namespace moe::gpu
