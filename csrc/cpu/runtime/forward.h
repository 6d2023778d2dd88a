// The forward pass of a layer, and its scratch memory.
#pragma once

#include <deque>

#include "cpu/runtime/layer.h"
#include "cpu/runtime/layer_call.h"
#include "cpu/runtime/pages.h"
#include "cpu/runtime/routing.h"

namespace moe {

// The routing and the scratch of one pass.
struct PassMemory {
  Routing routing;
  Scratch shared, by_thread;
};

// Memory that outlives a call, so that a warm one allocates nothing. All layers share it.
struct Workspace {
  std::deque<PassMemory> passes{1};  // there are more only where experts come from a disk
  std::vector<Batch> parts;          // of those passes
  std::vector<int> routes;           // of them all, by expert
};

// Computes the batch's outputs.
void forward(const Layer& layer, const Batch& batch, Pool& pool, Workspace& workspace);

}  // namespace moe
