#pragma once

#include "cuda/kernels/product/lanes.h"

namespace moe::gpu {

inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xffffffff;
inline constexpr size_t kSharedBytesUnasked = 48 << 10;

// A library is compiled for one architecture, so its host code knows that too.
#ifdef __CUDA_ARCH_LIST__
inline constexpr int kArchitecture = __CUDA_ARCH_LIST__ / 10;
#else
inline constexpr int kArchitecture = 80;
#endif

// The same value, which the compiler now keeps in a register. It would compute it again in every round of a loop.
// No grid has a depth, but the compiler cannot know that, so even a constant stays. The whole warp must call it.
MOE_DEVICE int kept(int value) { return __shfl_xor_sync(kWholeWarp, value + blockIdx.z * threadIdx.x, 0); }

template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), dim3 blocks, int threads, size_t shared_bytes, cudaStream_t stream,
                   const Arguments&... arguments) {
  if (shared_bytes > kSharedBytesUnasked) {
    const cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (error != cudaSuccess) return error;
  }
  cudaLaunchConfig_t config{};
  config.gridDim = blocks;
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace moe::gpu
