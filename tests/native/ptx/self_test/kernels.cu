// Small kernels that test the interpreter's control flow, memory and checks.
#include <cuda_pipeline.h>

#include "exported.h"

// Defines a kernel, and a function of that name which launches a block of two warps. `data` has 256 words.
#define KERNEL(name)                                                \
  __global__ void name##_kernel(int* data);                         \
  EXPORTED void name(int* data) { name##_kernel<<<1, 64>>>(data); } \
  __global__ void name##_kernel(int* data)

constexpr unsigned kWholeWarp = 0xffffffff;

// Sound kernels.

// Lanes leave the loop at different times, and must meet again at the shuffle.
KERNEL(count_collatz_steps_of_neighbour) {
  int steps = 0;
  for (int number = data[threadIdx.x]; number != 1; ++steps) number = number % 2 ? 3 * number + 1 : number / 2;
  data[threadIdx.x] = __shfl_xor_sync(kWholeWarp, steps, 1);
}

KERNEL(reverse_through_async_copies) {
  __shared__ __align__(16) int shared[256];
  __pipeline_memcpy_async(shared + 4 * threadIdx.x, data + 4 * threadIdx.x, 16);
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
  for (int index = threadIdx.x; index < 256; index += blockDim.x) data[index] = shared[255 - index];
}

__device__ int kSquares[8] = {0, 1, 4, 9, 16, 25, 36, 49};

// An array with a variable index lives on the stack.
KERNEL(add_square_through_the_stack) {
  const int number = data[threadIdx.x];
  volatile int sums[8];
  for (int index = 0; index < 8; ++index) sums[index] = number + kSquares[index];
  data[threadIdx.x] = sums[number % 8];
}

KERNEL(vote_on_33_and_on_99) {
  const int has_33 = __syncthreads_or(data[threadIdx.x] == 33);
  const int has_99 = __syncthreads_or(data[threadIdx.x] == 99);
  data[threadIdx.x] = 10 * has_33 + has_99;
}

KERNEL(take_turns) { data[threadIdx.x] = atomicAdd(data + 255, gridDim.x); }

KERNEL(read_fresh_shared_memory) {
  __shared__ volatile int shared[64];
  data[threadIdx.x] = shared[threadIdx.x];
}

struct Table {
  int entries[2];
};

// Each lane reads another space through one generic pointer.
__global__ void read_every_space_kernel(int* data, const __grid_constant__ Table table) {
  __shared__ int shared[64];
  int local[2] = {-10, -20};
  shared[threadIdx.x] = -30;
  const int* const pointers[4] = {data + 255, shared + threadIdx.x, local + data[0], table.entries + data[0]};
  data[64 + threadIdx.x] = *pointers[threadIdx.x % 4];
}

EXPORTED void read_every_space(int* data) { read_every_space_kernel<<<1, 64>>>(data, {{-40, -50}}); }

// Kernels with one fault each.

KERNEL(write_beyond_an_allocation) { data[threadIdx.x + 193] = 1; }

KERNEL(write_beyond_shared_memory) {
  __shared__ volatile int shared[64];
  shared[data[threadIdx.x]] = 1;
}

KERNEL(write_beyond_the_stack) {
  volatile int stack[8];
  stack[data[threadIdx.x]] = 1;
}

KERNEL(load_a_misaligned_vector) {
  const int4 vector = *reinterpret_cast<int4*>(data + data[0]);
  data[threadIdx.x] = vector.x + vector.y + vector.z + vector.w;
}

KERNEL(read_without_a_barrier) {
  __shared__ volatile int shared[64];
  shared[threadIdx.x] = 1;
  data[threadIdx.x] = shared[threadIdx.x ^ 1];
}

KERNEL(overwrite_without_a_barrier) {
  __shared__ volatile int shared[64];
  if (threadIdx.x == 0) data[0] = shared[32];
  shared[threadIdx.x] = 1;
}

KERNEL(read_a_copy_too_soon) {
  __shared__ __align__(16) int shared[256];
  __pipeline_memcpy_async(shared + 4 * threadIdx.x, data + 4 * threadIdx.x, 16);
  __pipeline_commit();
  __pipeline_wait_prior(1);
  __syncthreads();
  data[threadIdx.x] = shared[threadIdx.x];
}

KERNEL(exit_before_a_copy_lands) {
  __shared__ __align__(16) int shared[256];
  __pipeline_memcpy_async(shared + 4 * threadIdx.x, data + 4 * threadIdx.x, 16);
  __pipeline_commit();
}

KERNEL(shuffle_from_lanes_that_left) {
  if (threadIdx.x % 32 < 16) data[threadIdx.x] = __shfl_xor_sync(kWholeWarp, threadIdx.x, 16);
}

KERNEL(vote_without_being_named) { data[threadIdx.x] = __ballot_sync(data[0], true); }

KERNEL(load_matrices_with_half_a_warp) {
  __shared__ __align__(16) int shared[4];
  if (threadIdx.x % 32 >= 16) return;
  const unsigned row = __cvta_generic_to_shared(shared);
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(data[threadIdx.x]) : "r"(row));
}

// The two barriers differ in kind, so that the compiler cannot merge them.
__device__ void wait_at_one_of_two_barriers(bool is_first, int* data) {
  if (is_first) {
    __syncthreads();
  } else {
    data[threadIdx.x] = __syncthreads_or(data[threadIdx.x]);
  }
}

KERNEL(part_warps_between_barriers) { wait_at_one_of_two_barriers(threadIdx.x < 32, data); }

KERNEL(part_lanes_between_barriers) { wait_at_one_of_two_barriers(threadIdx.x % 2, data); }

KERNEL(divide_by_zero) { data[threadIdx.x] = 100 / (data[threadIdx.x] - 7); }

KERNEL(loop_for_ever) {
  while (*static_cast<volatile int*>(data) != 0) {
  }
}

KERNEL(use_an_unknown_instruction) { asm volatile("pmevent 1;"); }

KERNEL(use_an_unknown_modifier) { data[threadIdx.x] = atomicMax(data, 1); }

// Launches, which return CUDA's status.

__global__ void __launch_bounds__(128) do_nothing() {}

EXPORTED int launch(int threads, int blocks_in_y, int shared_bytes, int allowed_shared_bytes) {
  const cudaError_t status =
      cudaFuncSetAttribute(do_nothing, cudaFuncAttributeMaxDynamicSharedMemorySize, allowed_shared_bytes);
  if (status != cudaSuccess) return status;
  return cudaLaunchKernel(do_nothing, dim3(1, blocks_in_y), dim3(threads), nullptr, shared_bytes, nullptr);
}
