// How experts come to a GPU's slots while it serves. moe_plugin/backends/gpu/uploads.py has the order of the steps.
#pragma once

#include <cstdint>

namespace moe {

inline constexpr int32_t kNoSlot = -1;

// An expert of one of a list of layers, and its slot on the GPU. With kNoSlot, it returns to the CPU.
struct SlotChange {
  int32_t layer, expert, slot;
};

}  // namespace moe
