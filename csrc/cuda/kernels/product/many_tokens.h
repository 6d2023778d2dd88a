// The plain kernel for many tokens, which stands in for the pipelined one. Inputs pass through shared memory, a chunk
// at a time, by ordinary loads.
#pragma once

#include "cuda/kernels/product/group_block.h"

namespace moe::gpu {

inline constexpr int kManyWarps = 4;
inline constexpr int kManyThreads = kManyWarps * kWarp;
inline constexpr int kChunkBytes = 384;  // whole steps in each of its encodings

using ManyBlock = GroupBlock<kManyWarps>;

// A block's shared memory.
struct ManyShared {
  union {
    U32 inputs[kGroupRoutes][kChunkBytes / sizeof(U32) + 1];  // the extra vector keeps rows on different banks
    ManyBlock::SharedTotals totals;
  };
  WeightedRoute routes[kGroupRoutes];
};

// Adds this warp's strip times the inputs of the block's group to `totals`.
template <class Step>
MOE_DEVICE void multiply_group(const Product& product, const ManyBlock& block, typename Step::Cursor cursor,
                               ManyShared& shared, LaneTotals& totals) {
  constexpr int kCopiers = kManyThreads / kGroupRoutes;
  constexpr int kRowBytes = sizeof shared.inputs[0];
  const int steps = product.inputs.steps;
  const int step_bytes = product.inputs.step_bytes();
  const int chunk_steps = kChunkBytes / step_bytes;
  // The last route fills up its product, whose columns do not affect each other.
  const int member = threadIdx.x / kCopiers;
  const int count = block.count();
  const uint8_t* source = input_row(product, block.route(member));
  const bool is_needed = member < round_up(count, int{kProductInputs});

  for (int first = 0; first < steps; first += chunk_steps, source += kChunkBytes) {
    const int bytes = min(chunk_steps, steps - first) * step_bytes;
    for (int index = threadIdx.x % kCopiers; is_needed && index * int(sizeof(U32)) < bytes; index += kCopiers) {
      shared.inputs[member][index] = load<U32>(source + index * sizeof(U32));
    }
    __syncthreads();
    for (int offset = 0; offset < bytes; offset += step_bytes, cursor.advance()) {
      const Step step(cursor.block(), cursor.step());
      const auto fragment = step.fragment(threadIdx.x % 4);
      MOE_UNROLL
      for (int index = 0; index < kProducts; ++index) {
        if (index * kProductInputs >= count) continue;
        const auto* inputs = reinterpret_cast<const uint8_t*>(shared.inputs[index * kProductInputs]);
        step.add_products(fragment, inputs + offset, kRowBytes, product.inputs.terms(), totals[index]);
      }
    }
    __syncthreads();
  }
}

template <class Step>
__global__ void __launch_bounds__(kManyThreads, 3) multiply_many(const __grid_constant__ Product product) {
  if (ManyBlock::is_spare(product)) return;
  const ManyBlock block(product);
  ManyShared& shared = *static_cast<ManyShared*>(shared_memory());
  if (threadIdx.x < kGroupRoutes) shared.routes[threadIdx.x] = with_weight(product, block.route(threadIdx.x));

  LaneTotals totals = {};
  const auto cursor = block.cursor<typename Step::Cursor>();
  multiply_group<Step>(product, block, cursor, shared, totals);
  block.share(totals, cursor, shared.totals);
  __syncthreads();
  block.finish(shared.totals, shared.routes, block.count());
}

template <class Step>
cudaError_t launch_many(const Product& product, cudaStream_t stream) {
  return launch(multiply_many<Step>, ManyBlock::grid(product), kManyThreads, sizeof(ManyShared), stream, product);
}

}  // namespace moe::gpu
