#pragma once

#include "cuda/runtime/layer.h"

namespace moe::gpu {

// If the expert is streamed, it stays on the GPU, in the slot of the evicted one. The CPU must have every expert.
struct Keep {
  int32_t expert, evicted, slot;
  bool is_kept;  // the answer
};

struct Streaming {
  double break_even_routes = 0;
  std::span<Keep> keeps;
};

// Enqueues a layer. With `break_even_routes` above zero, and outside capture, it waits for the routes and streams the
// CPU's busiest experts; see StreamPlan. Otherwise it never waits.
void forward(Layer& layer, const Batch& batch, const Streaming& streaming, cudaStream_t stream);

}  // namespace moe::gpu
