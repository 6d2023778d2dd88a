// The library of one codec on one tier. The build includes the header of each before this file and names MOE_CODEC.
#include "cpu/kernels/matmul.h"
#include "cpu/kernels/second_terms.h"
#ifdef MOE_AMX
#include "cpu/kernels/amx_matmul.h"
#endif

namespace moe {
namespace {

template <class Any>
struct KernelOf {
  using Type = Matmul<Any>;
};
#ifdef MOE_AMX
template <IntegerCodec Any>
struct KernelOf<Any> {
  using Type = AmxMatmul<Any, AmxIntegers<Any>>;
};
template <PairCodec Any>
struct KernelOf<Any> {
  using Type = AmxMatmul<Any, AmxPairs<Any>>;
};
#endif

using Codec = MOE_CODEC;
using Kernel = KernelOf<Codec>::Type;
using Steps = StepsOf<Codec>::Type;

template <class Any>
constexpr float output_factor() {
  if constexpr (requires { Any::kOutputFactor; }) return Any::kOutputFactor;
  return 1;
}

void pack_tile(const Layout& layout, const Source& source, int tile, uint8_t* out) {
  const Layout shape = layout;  // a copy, which the stores below cannot alias
  const size_t stride = block_bytes<Codec>(shape, shape.block_columns);
  const int first_row = tile * kTileRows;
  const int rows = std::min(kTileRows, shape.rows - first_row);
  for (int row = 0; row < rows; ++row) {
    const int source_row = first_row + row;
    using Prefix = std::conditional_t<kRowPrefix<Codec> == 2, uint16_t, uint32_t>;
    BlockWriter{out, row}.copy<Prefix>(0, source.data.row(source_row), kRowPrefix<Codec>);
    SourceBlock block{.data = source.data.row(source_row) + kRowPrefix<Codec>,
                      .scales = source.scales.row(source_row),
                      .zero_points = source.zero_points.row(source_row),
                      .index = 0,
                      .first_column = 0,
                      .columns = 0,
                      .scale_type = shape.scale_type,
                      .codebook = shape.codebook};
    for (; block.first_column < shape.columns; block.first_column += shape.block_columns, ++block.index) {
      block.columns = std::min(shape.block_columns, shape.columns - block.first_column);
      Codec::pack(block, {out + kTileRows * kRowPrefix<Codec> + block.index * stride, row});
    }
  }
}

void encode(float* values, int steps, uint8_t* out, bool keep_remainder) {
  auto* inputs = reinterpret_cast<Steps::Input*>(out);
  for (int step = 0; step < steps; ++step) Steps::encode(values + step * Steps::kColumns, inputs[step], keep_remainder);
}

template <class Any>
constexpr decltype(CodecKernels::encode_refined) refining_encoder() {
  if constexpr (IntegerCodec<Any>) return SecondTerms<typename StepsOf<Any>::Type>::encode;
  return nullptr;
}

void multiply(const Product& product) {
  Kernel::run(product);
  if (product.refinements.flags) Matmul<Codec>::add_refinements(product);
  if constexpr (kRowPrefix<Codec> == 0) return;
  const size_t stride = tile_bytes<Codec>(*product.layout);
  for (int input = 0; input < product.input_count; ++input) {
    for (int row = 0; row < product.tile_count * kTileRows; row += kLanes) {
      float* sums = product.out + input * product.out_stride + row;
      const Block tile{product.tiles + row / kTileRows * stride, row % kTileRows, product.layout};
      store(sums, scale_rows<Codec>(tile, load<F32>(sums)));
    }
  }
}

// Returns the weights of kLanes rows in one column of a step.
template <class Any>
MOE_INLINE F32 weights_at(Block block, int step, int column) {
  if constexpr (IntegerCodec<Any>) {
    const int group = column / Any::kCodes.group;
    const I32 code = (I32)(Any::codes(block, step, column / 4) >> 8 * (column % 4) & 255);
    const F32 scaled = Any::scale(block, step, group) * to_float(code - Any::kCodes.zero);
    if constexpr (Any::kCodes.offset) return scaled + Any::offset(block, step, group);
    return scaled;
  } else {
    return Any::weight(block, step, column);
  }
}

void decode_row(const Layout& layout, const uint8_t* tile, int row, float* out) {
  constexpr int kColumns = IntegerCodec<Codec> ? kIntegerStep : kFloatStep;
  const int lane = row % kLanes;
  const float row_scale = scale_rows<Codec>({tile, row - lane, &layout}, splat(1))[lane];
  Cursor cursor = Cursor::at<Codec>(tile, layout, kColumns);
  for (int first = 0; first < layout.columns; first += kColumns, cursor.advance()) {
    const Block block{cursor.block, row - lane, &layout};
    MOE_ROLLED
    for (int column = 0; column < std::min(kColumns, layout.columns - first); ++column)
      out[first + column] = row_scale * weights_at<Codec>(block, cursor.step, column)[lane];
  }
}

}  // namespace

MOE_EXPORT const CodecKernels moe_kernels{
    .step_columns = Steps::kColumns,
    .encoded_step_bytes = sizeof(Steps::Input),
    .scratch_bytes = Kernel::kScratchBytes,
    .encoding_is_lossy = Steps::kLossy,
    .output_factor = output_factor<Codec>(),
    .tile_bytes = tile_bytes<Codec>,
    .pack_tile = pack_tile,
    .encode = encode,
    .encode_refined = refining_encoder<Codec>(),
    .multiply = multiply,
    .decode_row = decode_row,
};

}  // namespace moe
