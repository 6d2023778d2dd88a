// A block takes a group of routes to one expert, and each warp a strip. Weights go from memory straight into the tensor
// cores' registers, since their layout already suits those. Inputs pass through shared memory, a chunk at a time.
#pragma once

#include <algorithm>

#include "cuda/kernels/strip.h"

namespace moe::gpu {

inline constexpr int kManyWarps = 4, kManyThreads = kManyWarps * kWarp;
inline constexpr int kProductInputs = 8, kProducts = kGroupRoutes / kProductInputs;
inline constexpr int kChunkBytes = 384;  // whole steps in every encoding

// The extra vector in each row keeps rows on different banks.
union ManyShared {
  U32 inputs[kGroupRoutes][kChunkBytes / sizeof(U32) + 1];
  F32 totals[kGroupRoutes][kManyWarps * kStripVectors + 1];
};

template <class Step>
MOE_DEVICE void multiply_group(const Product& product, const Group& group, typename Step::Cursor cursor,
                               ManyShared& shared, F32 (&totals)[kProducts][2]) {
  constexpr int kCopiers = kManyThreads / kGroupRoutes, kRowBytes = sizeof shared.inputs[0];
  const int steps = product.inputs.steps, step_bytes = product.inputs.step_bytes(),
            chunk_steps = kChunkBytes / step_bytes;
  // The last route fills up its product, whose columns do not affect each other.
  const int member = threadIdx.x / kCopiers;
  const uint8_t* source = input_row(product, product.sorted.routes[group.first + min(member, group.count - 1)]);
  const bool is_needed = member < round_up(group.count, int{kProductInputs});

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
        if (index * kProductInputs >= group.count) continue;
        const auto* inputs = reinterpret_cast<const uint8_t*>(shared.inputs[index * kProductInputs]);
        step.add_products(fragment, inputs + offset, kRowBytes, product.inputs.terms, totals[index]);
      }
    }
    __syncthreads();
  }
}

template <class Step>
__global__ void __launch_bounds__(kManyThreads, 3) multiply_many(const __grid_constant__ Product product) {
  if (int(blockIdx.y) >= product.sorted.totals[0]) return;
  const Group group = product.sorted.groups[blockIdx.y];
  const uint8_t* expert = product.bank + group.slot * product.expert_bytes;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, vector = lane / 4;
  const int projections = product.projection_count(), first_strip = blockIdx.x * (kManyWarps / projections);
  const int strips = min(kManyWarps / projections, product.strips() - first_strip);
  ManyShared& shared = *static_cast<ManyShared*>(shared_memory());

  F32 totals[kProducts][2] = {};
  const int strip = first_strip + min(warp / projections, strips - 1);
  const typename Step::Cursor cursor(product.projections[warp % projections], expert, strip, vector, 0, 1);
  multiply_group<Step>(product, group, cursor, shared, totals);
  MOE_UNROLL
  for (int index = 0; index < 2 * kProducts; ++index) {
    const int member = index / 2 * kProductInputs + lane % 4 * 2 + index % 2;
    shared.totals[member][warp * kStripVectors + vector] = cursor.scaled(totals[index / 2][index % 2]);
  }
  __syncthreads();

  const int items = group.count * strips;
  for (int first = warp * (kWarp / kStripVectors); first < items; first += kManyThreads / kStripVectors) {
    const int wanted = first + lane / kStripVectors, item = min(wanted, items - 1), member = item / strips;
    const F32* own = &shared.totals[member][item % strips * projections * kStripVectors + lane % kStripVectors];
    finish_strip(product, expert, product.sorted.routes[group.first + member], first_strip + item % strips, own[0],
                 own[(projections - 1) * kStripVectors], wanted == item);
  }
}

template <class Step>
cudaError_t launch_many(const Product& product, cudaStream_t stream) {
  const int routes = product.routes.tokens * product.routes.top_k;
  const int most_groups = routes / kGroupRoutes + std::min(routes, product.routes.map.count);
  const dim3 blocks(ceil_div(product.strips() * product.projection_count(), kManyWarps), most_groups);
  return launch(multiply_many<Step>, blocks, kManyThreads, sizeof(ManyShared), stream, product);
}

}  // namespace moe::gpu
