// All the device code that is not C++ or a documented intrinsic. The tests replace this file with a model of it.
//
// In a tensor-core product, lane 4 * g + t holds rows g and g + 8 of A and C, column g of B, and columns 2 * t and
// 2 * t + 1 of C. Its words of A alternate between those rows. Along the inner dimension it holds word t of each four.
#pragma once

#include <cstdint>

namespace moe::gpu {

__device__ __forceinline__ void* shared_memory() {
  extern __shared__ uint4 bytes[];
  return bytes;
}

// Four unsigned bytes times four signed ones.
__device__ __forceinline__ int32_t dot_bytes(uint32_t codes, uint32_t inputs, int32_t sum) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(codes), "r"(inputs));
  return sum;
}

__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
}

__device__ __forceinline__ void multiply_bytes_k16(const uint32_t (&a)[2], uint32_t b, int32_t (&c)[4]) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(b));
}

__device__ __forceinline__ void multiply_bytes_k32(const uint32_t (&a)[4], const uint32_t (&b)[2], int32_t (&c)[4]) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

__device__ __forceinline__ void multiply_tf32_k8(const uint32_t (&a)[4], const uint32_t (&b)[2], float (&c)[4]) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

}  // namespace moe::gpu
