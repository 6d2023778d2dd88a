#pragma once

#include "cuda/runtime/hand_off/doorbell.h"

namespace moe::gpu {

// Tries the wanted way in a graph, or with Way::kAny the faster and then the other. Throws if none works.
Way working_way(Way wanted, HostWorker::Seconds patience);

}  // namespace moe::gpu
