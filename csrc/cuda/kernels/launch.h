// Launches a kernel, and has the facts about the GPU that every kernel uses.
#pragma once

#include "cuda/kernels/product/lanes.h"

namespace moe::gpu {

inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xffffffff;
inline constexpr size_t kDefaultSharedBytes = 48 << 10;  // a kernel must ask for more shared memory than this

// The compute capability, such as 89. A library is compiled for only one, so its host code knows it too.
#ifdef __CUDA_ARCH_LIST__
inline constexpr int kArchitecture = __CUDA_ARCH_LIST__ / 10;
#else
inline constexpr int kArchitecture = 80;
#endif

// Returns the same value, in a form that the compiler keeps in a register and does not compute again in a loop.
// No grid has a depth, but the compiler cannot know that, so even a constant stays. The whole warp must call it.
MOE_DEVICE int in_register(int value) { return __shfl_xor_sync(kWholeWarp, value + blockIdx.z * threadIdx.x, 0); }

// Launches the kernel, after asking for its shared memory if that is needed.
template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), dim3 blocks, int threads, size_t shared_bytes, cudaStream_t stream,
                   const Arguments&... arguments) {
  if (shared_bytes > kDefaultSharedBytes) {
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
