// The kernel for a few tokens, as in decoding. A block takes one strip for one route, and its threads divide the
// columns. Nothing is sorted, and no route's result depends on another's.
#pragma once

#include "cuda/kernels/product/strip.h"

namespace moe::gpu {

inline constexpr int kFewThreads = 256;

template <class Step>
__global__ void __launch_bounds__(kFewThreads, 2) multiply_few(const __grid_constant__ Product product) {
  const int route = blockIdx.x;
  const int strip = product.first_strip + blockIdx.y;
  const int slot = slot_of(product.routes, route);
  if (slot == kInactive) return;
  const uint8_t* expert = product.bank + slot * product.expert_bytes;
  const int threads = kFewThreads / product.projection_count();
  const int stride = threads / kStripVectors;
  const int vector = threadIdx.x % kStripVectors;
  const int first = threadIdx.x % threads / kStripVectors;

  typename Step::Cursor cursor(product.projections[threadIdx.x / threads], expert, strip, vector, first, stride);
  const uint8_t* input = input_row(product, route);
  const typename Step::Lane lane;
  F32 total{};
  for (int step = first; step < product.inputs.steps; step += stride, cursor.advance()) {
    Step(cursor.block(), cursor.step()).add_product(lane, input + step * product.inputs.step_bytes(), total);
  }

  F32* totals = static_cast<F32*>(shared_memory());
  totals[threadIdx.x] = cursor.scaled(total);
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  F32 sums{};
  F32 gate{};
  for (int index = vector; index < threads; index += kStripVectors) sums = sums + totals[index];
  for (int index = threads + vector; index < kFewThreads; index += kStripVectors) gate = gate + totals[index];
  // The expert is found again, since keeping its address through the loop would make some codecs spill.
  finish_strip(product, product.bank + slot * product.expert_bytes, with_weight(product, route), strip, sums, gate,
               threadIdx.x < kStripVectors);
}

template <class Step>
cudaError_t launch_few(const Product& product, cudaStream_t stream) {
  // Routes vary fastest, so that those to one expert find its strip in L2.
  const dim3 blocks(product.routes.tokens * product.routes.top_k, product.strips);
  return launch(multiply_few<Step>, blocks, kFewThreads, kFewThreads * sizeof(F32), stream, product);
}

}  // namespace moe::gpu
