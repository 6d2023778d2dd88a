// A grid of GPU threads on one host thread. See threads.cpp.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#pragma GCC visibility push(default)
inline namespace emulated_cuda {

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };

// Where the running GPU thread is in its grid.
struct Place {
  dim3 thread, block, block_size;
  void* shared_memory;
};

// An operation of a whole warp. It takes the operands of each of the 32 lanes.
using Collective = void (*)(void* const* operands);

const Place& this_place();
bool block_barrier(bool vote);  // returns whether any thread voted
void warp_collective(Collective, void* operands);

// A thread's asynchronous copies of 16 bytes. Each spoils its destination at once, and lands only when it is waited
// for.
void begin_copy(void* to, const void* from);
void commit_copies();
void land_copies(int batches_left);

// Runs every thread of a launch. Returns false if those of a warp or a block waited at different barriers.
bool run_grid(const cudaLaunchConfig_t&, const std::function<void()>& kernel);
cudaError_t allow_shared_memory(const void* function, int bytes);
cudaError_t enqueue_kernel(const cudaLaunchConfig_t&, const void* function, std::function<void()> kernel);

}  // namespace emulated_cuda
#pragma GCC visibility pop
