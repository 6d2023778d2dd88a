// Changes the maps of many layers in one launch.
#pragma once

#include <cuda_runtime_api.h>

#include "common/slot_change.h"

namespace moe::gpu {

// A list of changes, which is passed as the kernel's argument and so may have 4 KiB. No two changes are for the same
// expert.
struct Remapping {
  static constexpr int kMostChanges = 128;

  struct Change {
    int32_t *device_slots, *host_slots;
    int32_t expert, slot;
  };

  Change changes[kMostChanges];
  int count;
};
static_assert(sizeof(Remapping) <= 4096);

cudaError_t remap(const Remapping&, cudaStream_t);

}  // namespace moe::gpu
