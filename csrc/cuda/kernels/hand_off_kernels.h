// Variants of the hand-off's kernels that save time: for decoding, and for a prompt that streams.
#pragma once

#include "cuda/kernels/arguments.h"

namespace moe::gpu {

// Further work for the kernel that sends a few tokens to the CPU. Each part saves a node of a graph.
struct AlsoWithSending {
  // Its last block sets this flag, which starts the CPU, or sets `done` itself if no route is the CPU's.
  uint32_t* ready;
  unsigned long long* tally;  // of the blocks that have ended; on the device, and zero between launches

  // Further blocks encode the tokens for these routes.
  SlotMap resident;
  Inputs inputs;
};

cudaError_t send_to_host(const Routes&, const Matrix& x, int width, const Request&, const Exchange&,
                         const AlsoWithSending&, cudaStream_t);

// Does what `add_up` does, where the CPU has left its share in bf16. The width is a multiple of 32.
cudaError_t add_up_with_bf16_share(const Sum&, cudaStream_t);

// Launches a kernel that runs until the host has set `awaited`, and then clears `flag`.
// See cuda/runtime/hand_off/early_waits.h.
cudaError_t clear_once_set(const uint32_t* awaited, uint32_t* flag, cudaStream_t);

}  // namespace moe::gpu
