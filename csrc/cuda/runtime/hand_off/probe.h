// Finds out which hand-off method works with this driver.
#pragma once

#include "cuda/runtime/hand_off/doorbell.h"

namespace moe::gpu {

// Returns the faster of the allowed methods that works in a replayed graph. Throws if none does.
HandOffMethod working_hand_off_method(bool may_use_memory_operations, bool may_use_host_functions,
                                      HostWorker::Seconds patience);

}  // namespace moe::gpu
