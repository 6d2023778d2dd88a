#pragma once

#include "cpu/runtime/layer.h"
#include "cpu/runtime/pages.h"
#include "cpu/runtime/routing.h"

namespace moe {

// Memory that outlives a call, so that a warm one allocates nothing. All layers share it.
struct Workspace {
  Routing routing;
  Scratch shared, by_thread;
};

void forward(const Layer& layer, const Batch& batch, Pool& pool, Workspace& workspace);

}  // namespace moe
