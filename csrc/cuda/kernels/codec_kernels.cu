// The kernels of one codec. The build names it in MOE_CODEC, and its header in MOE_CODEC_HEADER.
#include "cuda/kernels/product/lanes.h"
// Codecs are written in terms of the above.
#include MOE_CODEC_HEADER
#include "cuda/kernels/linear/decoding.h"
#include "cuda/kernels/linear/products.h"
#include "cuda/kernels/product/few_tokens.h"
#include "cuda/kernels/product/many_tokens.h"
#include "cuda/kernels/product/pipelined.h"
#include "cuda/kernels/product/pipelined_steps.h"

namespace moe::gpu {
namespace {

using Codec = MOE_CODEC;
using Step = std::conditional_t<IntegerCodec<Codec>, IntegerStep<Codec>, FloatStep<Codec>>;
using PipelinedStep = std::conditional_t<IntegerCodec<Codec>, SignedStep<Codec>, Bf16Step<Codec>>;

cudaError_t multiply(const Product& product, cudaStream_t stream) {
  if (product.kernel == Kernel::kFewTokens) return launch_few<Step>(product, stream);
  if (product.kernel == Kernel::kPlain) return launch_many<Step>(product, stream);
  if (product.kernel == Kernel::kPipelined) return launch_pipelined<PipelinedStep, SmallShape>(product, stream);
  return launch_pipelined<PipelinedStep, LargeShape>(product, stream);
}

}  // namespace

CodecKernels codec_kernels() {
  return {.encoding = Step::kEncoding,
          .pipelined_encoding = PipelinedStep::kEncoding,
          .block_bytes = Codec::block_bytes,
          .multiply = multiply,
          .multiply_linear = launch_linear<Step>,
          .decode = launch_decoding<Codec>};
}

}  // namespace moe::gpu
