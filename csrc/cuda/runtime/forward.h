// A layer's forward pass on a CUDA device.
#pragma once

#include "cuda/runtime/layer.h"

namespace moe::gpu {

// Enqueues a call of the layer. With `break_even_routes` above zero, and outside capture, it waits for the routes and
// streams the CPU's busiest experts; see StreamPlan. Otherwise it never waits.
void forward(Layer& layer, const Batch& batch, const RouteFilter& filter, const Streaming& streaming,
             cudaStream_t stream);

}  // namespace moe::gpu
