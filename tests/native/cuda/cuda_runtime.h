// Stands in for CUDA's header: the language extensions and intrinsics that the kernels use.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "threads.h"

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define MOE_UNROLL
#define MOE_ROLLED

#define threadIdx (this_place().thread)
#define blockIdx (this_place().block)
// This is no macro, since it is also a field of the launch's configuration.
inline constexpr struct {
  struct {
    operator unsigned() const { return this_place().block_size.x; }
  } x;
} blockDim{};

struct alignas(8) uint2 {
  uint32_t x, y;
};

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

inline int min(int a, int b) { return std::min(a, b); }
inline int max(int a, int b) { return std::max(a, b); }

inline void __syncthreads() { block_barrier(false); }
inline int __syncthreads_or(int vote) { return block_barrier(vote); }

// Threads take turns, so nothing can come between.
inline int atomicAdd(int* at, int value) { return std::exchange(*at, *at + value); }
inline unsigned long long atomicAdd(unsigned long long* at, unsigned long long value) {
  return std::exchange(*at, *at + value);
}

inline float __ldcv(const float* at) { return *at; }
inline unsigned long long __ldcv(const unsigned long long* at) { return *at; }
inline void __stwt(unsigned long long* at, unsigned long long value) { __atomic_store_n(at, value, __ATOMIC_RELAXED); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  const auto byte = [&](int index) { return uint32_t(bytes >> 8 * (selectors >> 4 * index & 7) & 255) << 8 * index; };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

// The mask is ignored: the whole warp always takes part.
inline int __shfl_xor_sync(unsigned, int value, int difference) {
  struct Operands {
    int value, difference, result;
  } shuffle{value, difference, 0};
  warp_collective(
      [](void* const* operands) {
        for (int lane = 0; lane < 32; ++lane) {
          Operands& receiver = *static_cast<Operands*>(operands[lane]);
          receiver.result = static_cast<Operands*>(operands[lane ^ receiver.difference])->value;
        }
      },
      &shuffle);
  return shuffle.result;
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  unsigned ballot = vote;
  warp_collective(
      [](void* const* operands) {
        unsigned votes = 0;
        for (int lane = 0; lane < 32; ++lane) votes |= *static_cast<unsigned*>(operands[lane]) << lane;
        for (int lane = 0; lane < 32; ++lane) *static_cast<unsigned*>(operands[lane]) = votes;
      },
      &ballot);
  return ballot;
}

template <class... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute, int bytes) {
  return allow_shared_memory(reinterpret_cast<const void*>(kernel), bytes);
}

// Arguments are copied at the launch, or at its capture.
template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return enqueue_kernel(*config, reinterpret_cast<const void*>(kernel),
                        [kernel, ... copies = Parameters(arguments)] { kernel(copies...); });
}
