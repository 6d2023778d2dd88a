// What the library of one codec exports.
#include "cuda/kernels/arguments.h"

namespace moe::gpu {

CodecKernels codec_kernels();

MOE_EXPORT const CodecKernels moe_kernels = codec_kernels();

}  // namespace moe::gpu
