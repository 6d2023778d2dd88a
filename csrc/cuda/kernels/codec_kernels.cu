// The kernels of one codec. The build names it in MOE_CODEC, and its header in MOE_CODEC_HEADER.
#include "cuda/kernels/lanes.h"
// Codecs are written in terms of the above.
#include MOE_CODEC_HEADER
#include "cuda/kernels/few_tokens.h"
#include "cuda/kernels/float_steps.h"
#include "cuda/kernels/integer_steps.h"
#include "cuda/kernels/many_tokens.h"

namespace moe::gpu {
namespace {

using Codec = MOE_CODEC;
using Step = std::conditional_t<IntegerCodec<Codec>, IntegerStep<Codec>, FloatStep<Codec>>;

cudaError_t multiply(const Product& product, cudaStream_t stream) {
  return product.sorted.routes ? launch_many<Step>(product, stream) : launch_few<Step>(product, stream);
}

}  // namespace

CodecKernels codec_kernels() { return {Step::kEncoding, Codec::block_bytes, multiply}; }

}  // namespace moe::gpu
