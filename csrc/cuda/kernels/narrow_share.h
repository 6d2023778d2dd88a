#pragma once

#include "cuda/kernels/arguments.h"

namespace moe::gpu {

// As `add_up`, where the CPU has left its share in bf16. The width is a multiple of 32.
cudaError_t add_up_with_bf16_share(const Sum&, cudaStream_t);

}  // namespace moe::gpu
