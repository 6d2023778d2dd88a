// The kernels that multiply a section of a linear layer. A block takes few rows and divides their columns, so that
// even a narrow matrix fills the GPU. Each weight is decoded once for a group of tokens.
#pragma once

#include "cuda/kernels/linear/arguments.h"
#include "cuda/kernels/outputs.h"
#include "cuda/kernels/product/group_block.h"

namespace moe::gpu {

// Registers are sized for this many threads on a multiprocessor, in blocks of any size. With more, some codecs spill.
inline constexpr int kResidentThreads = 12 * kWarp;

// A block's share of a product: `kTiles` tiles, for a group of up to `kTokens` tokens.
template <int kTiles, int kTokens>
class LinearBlock {
  static constexpr int kRows = kTiles * kTileRows;

 public:
  static constexpr int kMostTokens = kTokens;

  // Launches a block for each share. `steps_at_once` is the number that a warp takes in one round.
  // The warps of a block do not depend on the tokens, so neither does the order of a sum.
  static cudaError_t start(void (*kernel)(LinearProduct), const LinearProduct& product, int steps_at_once,
                           cudaStream_t stream) {
    const int shares = ceil_div(product.section.tiles, kTiles);
    // Few blocks need many warps each to fill a large GPU. Many blocks spend less on adding up with few.
    const int wanted = shares <= 128 ? 8 : shares <= 1024 ? 4 : 2;
    const int useful = ceil_div(product.inputs.steps, steps_at_once);
    const int warps = wanted < useful ? wanted : useful;
    // Groups vary fastest, so that all but the first find the weights in L2.
    return launch(kernel, dim3(ceil_div(product.tokens, kTokens), shares), warps * kWarp,
                  warps * kTokens * kRows * sizeof(float), stream, product);
  }

  explicit MOE_DEVICE LinearBlock(const LinearProduct& product) : product_(product) {}

  MOE_DEVICE int tokens() const { return min(kTokens, product_.tokens - first_token()); }
  MOE_DEVICE const uint8_t* inputs() const { return product_.inputs.row(first_token()); }

  // Returns a cursor on one of the block's vectors. A tile beyond the section's last is the last again.
  template <class Cursor>
  MOE_DEVICE Cursor cursor(int vector, int step, int stride) const {
    const Section& section = product_.section;
    const int tile = min(first_tile() + vector / kVectorsPerTile, section.tiles - 1);
    prefetch_to_l2(section.places + tile);
    return Cursor(section.layout, section.block_bytes, section.tile(tile), vector, step, stride);
  }

  // Writes this warp's sums for a token and a vector to shared memory.
  static MOE_DEVICE void share(int token, int vector, F32 sums) {
    static_cast<F32*>(shared_memory())[(threadIdx.x / kWarp * kTokens + token) * (kRows / kLanes) + vector] = sums;
  }

  // Adds up what the warps have shared, and writes the outputs. The whole block must call it.
  MOE_DEVICE void finish() const {
    __syncthreads();
    const int row = threadIdx.x % kRows;
    const int tile = first_tile() + row / kTileRows;
    if (tile >= product_.section.tiles) return;
    const TilePlace place = product_.section.places[tile];
    if (row % kTileRows >= place.rows) return;
    const int output = place.first_output + row % kTileRows;
    const int warps = blockDim.x / kWarp;
    const float bias = product_.bias ? product_.bias[output] : 0;
    const float* shared = static_cast<const float*>(shared_memory());
    MOE_ROLLED
    for (int token = threadIdx.x / kRows; token < tokens(); token += blockDim.x / kRows) {
      float sum = 0;
      MOE_ROLLED
      for (int warp = 0; warp < warps; ++warp) sum += shared[(warp * kTokens + token) * kRows + row];
      store_as(product_.out_type, product_.out, int64_t{first_token() + token} * product_.outputs + output,
               fmaf(sum, place.multiplier, bias));
    }
  }

 private:
  static MOE_DEVICE int first_tile() { return blockIdx.y * kTiles; }
  static MOE_DEVICE int first_token() { return blockIdx.x * kTokens; }

  const LinearProduct& product_;
};

using FewLinearBlock = LinearBlock<1, 8>;
using ManyLinearBlock = LinearBlock<2, kGroupRoutes>;

// Multiplies a few tokens. Each thread takes whole steps of four rows, and no token's result depends on another's.
template <class Step>
__global__ void __launch_bounds__(kResidentThreads, 1) linear_few(const __grid_constant__ LinearProduct product) {
  const FewLinearBlock block(product);
  const int vector = threadIdx.x % kVectorsPerTile;
  const int first = threadIdx.x / kVectorsPerTile;
  const int stride = blockDim.x / kVectorsPerTile;
  const int tokens = block.tokens();
  auto cursor = block.cursor<typename Step::Cursor>(vector, first, stride);
  const typename Step::Lane lane;
  F32 totals[FewLinearBlock::kMostTokens] = {};
  MOE_ROLLED
  for (int step = first; step < product.inputs.steps; step += stride, cursor.advance()) {
    Step(cursor.block(), cursor.step())
        .add_to_each(lane, block.inputs() + step * product.inputs.step_bytes(), product.inputs.row_bytes(), tokens,
                     totals);
  }

  MOE_UNROLL
  for (int token = 0; token < FewLinearBlock::kMostTokens; ++token) {
    if (token >= tokens) break;
    F32 sums = cursor.scaled(totals[token]);
    MOE_UNROLL
    for (int other = kVectorsPerTile; other < kWarp; other *= 2) {
      const I32 bits = (I32)sums;
      sums = sums + (F32)each_lane([&](int row) { return __shfl_xor_sync(kWholeWarp, bits[row], other); });
    }
    if (threadIdx.x % kWarp < kVectorsPerTile) block.share(token, vector, sums);
  }
  block.finish();
}

// Multiplies a larger batch on the tensor cores. Each warp takes a run of steps of two tiles, and prefetches it to L2.
template <class Step>
__global__ void __launch_bounds__(kResidentThreads, 1) linear_many(const __grid_constant__ LinearProduct product) {
  constexpr int kStepsAhead = 4;
  constexpr int kLineBytes = 128;
  constexpr int kLinesAtOnce = kWarp / 2;
  const ManyLinearBlock block(product);
  const int lane = threadIdx.x % kWarp;
  const int tokens = block.tokens();
  const int row_bytes = product.inputs.row_bytes();
  const int run = ceil_div<int>(product.inputs.steps, blockDim.x / kWarp);
  const int first = threadIdx.x / kWarp * run;
  const int end = min(first + run, product.inputs.steps);
  const int step_weights = int(product.section.tile_bytes) / product.inputs.steps;  // in bytes, rounded down
  auto cursor = block.cursor<typename Step::Cursor>(lane / 4, first, 1);
  int line = first * step_weights + lane % kLinesAtOnce * kLineBytes;
  LaneTotals totals = {};
  MOE_ROLLED
  for (int step = first; step < end; ++step, cursor.advance()) {
    MOE_ROLLED
    for (; line < min(step + kStepsAhead, end) * step_weights; line += kLinesAtOnce * kLineBytes)
      prefetch_to_l2(cursor.tile() + line);
    const Step weights(cursor.block(), cursor.step());
    const auto fragment = weights.fragment(lane % 4);
    const uint8_t* inputs = block.inputs() + step * product.inputs.step_bytes();
    MOE_UNROLL
    for (int index = 0; index < kProducts; ++index) {
      if (index * kProductInputs >= tokens) break;
      weights.add_products(fragment, inputs + int64_t{index * kProductInputs} * row_bytes, row_bytes,
                           product.inputs.terms(), totals[index]);
    }
  }

  MOE_UNROLL
  for (int index = 0; index < 2 * kProducts; ++index) {
    const int token = index / 2 * kProductInputs + lane % 4 * 2 + index % 2;
    block.share(token, lane / 4, cursor.scaled(totals[index / 2][index % 2]));
  }
  block.finish();
}

template <class Step>
cudaError_t launch_linear(const LinearProduct& product, cudaStream_t stream) {
  if (product.tokens > kReproducibleTokens) return ManyLinearBlock::start(linear_many<Step>, product, 1, stream);
  return FewLinearBlock::start(linear_few<Step>, product, kWarp / kVectorsPerTile, stream);
}

}  // namespace moe::gpu
