// The forward pass of a layer, and its scratch memory.
#pragma once

#include <deque>

#include "cpu/experts/layer.h"
#include "cpu/experts/routing.h"
#include "cpu/runtime/layer_call.h"
#include "cpu/runtime/scratch.h"

namespace moe {

// Passes that run together read an absent expert once for all, but each keeps a row for each of its routes meanwhile.
// This bounds those rows.
inline constexpr size_t kMostBytesOfRows = size_t{2} << 30;

// The routing and the scratch of one pass.
struct PassMemory {
  Routing routing;
  CallMemory scratch;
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
