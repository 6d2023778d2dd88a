// The pipelined kernel for many tokens. Inputs are copied to shared memory two chunks ahead of their use. Weights are
// fetched ahead into L2, and go from there straight into the tensor cores' registers, since their layout already suits
// those. A warp decodes each step once, for all the routes of its group.
#pragma once

#include "cuda/kernels/product/group_block.h"

namespace moe::gpu {

inline constexpr int kStages = 3;
inline constexpr int kLineBytes = 128;

// Cards for data centres have 163 KiB of shared memory or more for a block, and the others 99 KiB.
inline constexpr bool kHasLargeSharedMemory =
    kArchitecture == 80 || kArchitecture / 10 == 9 || kArchitecture / 10 == 10;

// The shape of a thread block's work.
template <int kRouteCount, int kWarpCount, int kBlockCount, int kRunLength, int kChunkSize>
struct BlockShape {
  static constexpr int kRoutes = kRouteCount;
  static constexpr int kThreads = kWarpCount * kWarp;
  static constexpr int kBlocks = kBlockCount;     // that share a multiprocessor
  static constexpr int kRun = kRunLength;         // routes that are multiplied with no test between them
  static constexpr int kChunkBytes = kChunkSize;  // longer chunks need fewer barriers, and keep more in flight
  static constexpr int kRowBytes = kChunkBytes + sizeof(U32);  // which keeps rows on different banks
  static_assert(kChunkBytes % (2 * sizeof(ByteStep)) == 0 && kChunkBytes % sizeof(PairStep) == 0);

  using Block = GroupBlock<kWarpCount>;
  using Totals = LaneTotals[kRoutes / kGroupRoutes];
  struct Shared {
    union {
      uint8_t inputs[kStages][kRoutes][kRowBytes];
      typename Block::SharedTotals totals;
    };
    WeightedRoute routes[kRoutes];
  };
  static_assert(kBlocks * (sizeof(Shared) + 1024) <= (kHasLargeSharedMemory ? 164 : 100) << 10);
};

using SmallShape = BlockShape<kGroupRoutes, 4, 3, 16, kHasLargeSharedMemory ? 384 : 192>;
using LargeShape = BlockShape<kLargeGroupRoutes, 8, 1, 32, kHasLargeSharedMemory ? 384 : 192>;

// One thread's part in fetching chunks: inputs to shared memory, and weights to L2. Routes beyond the group's last get
// nothing, which corrupts only their own sums.
template <class Shape>
class Fetcher {
  static constexpr int kCopiers = Shape::kThreads / Shape::kRoutes;
  static constexpr int kLinesAtOnce = kWarp / 2;

 public:
  MOE_DEVICE Fetcher(const Product& product, const typename Shape::Block& block, const uint8_t* tile) {
    const int member = threadIdx.x / kCopiers;
    const int first = threadIdx.x % kCopiers * sizeof(U32);
    from_ = input_row(product, block.route(member)) + first;
    to_ = member * Shape::kRowBytes + first;
    bytes_left_ = member < block.count() ? product.inputs.row_bytes() - first : 0;
    // Half a warp reads each tile, a line each at a time.
    const int line_offset = threadIdx.x % kLinesAtOnce * kLineBytes;
    const bool is_gate = product.phase == Phase::kGateAndUp && threadIdx.x / kWarp % 2;
    line_ = tile + line_offset;
    weights_left_ = (is_gate ? product.projections[1].tile_bytes : product.projections[0].tile_bytes) - line_offset;
    weights_per_chunk_ = product.projections[0].tile_bytes / max(product.inputs.row_bytes() / Shape::kChunkBytes, 1);
  }

  // Starts fetching the next chunk, with its inputs going to that stage.
  MOE_DEVICE void start_next(int stage) {
    auto* inputs = reinterpret_cast<uint8_t*>(static_cast<typename Shape::Shared*>(shared_memory())->inputs);
    MOE_UNROLL
    for (int offset = 0; offset < Shape::kChunkBytes; offset += kCopiers * sizeof(U32)) {
      if (offset < bytes_left_)
        start_copy(inputs + to_ + stage * Shape::kRoutes * Shape::kRowBytes + offset, from_ + offset);
    }
    end_batch_of_copies();
    from_ += Shape::kChunkBytes;
    bytes_left_ -= Shape::kChunkBytes;
    MOE_ROLLED
    for (weights_to_prefetch_ += weights_per_chunk_; weights_to_prefetch_ > 0; weights_to_prefetch_ -= kBytesAtOnce) {
      if (weights_left_ > 0) prefetch_to_l2(line_);
      line_ += kBytesAtOnce;
      weights_left_ -= kBytesAtOnce;
    }
  }

 private:
  static constexpr int kBytesAtOnce = kLinesAtOnce * kLineBytes;
  const uint8_t *from_, *line_;
  int to_;  // within a stage
  int bytes_left_, weights_left_;
  // These two are the same in every thread, since the large shape has no register to spare.
  int weights_per_chunk_;
  int weights_to_prefetch_ = 0;
};

// Adds the second terms of bytes, for the routes whose step has one. It takes 16 routes at a time.
template <class Step, class Shape>
MOE_DEVICE void add_second_terms(const Step& step, const typename Step::Lane& lane, const uint8_t* inputs, int count,
                                 typename Shape::Totals& totals) {
  const int lane_index = threadIdx.x % kWarp;
  MOE_UNROLL
  for (int first = 0; first < Shape::kRoutes; first += kWarp) {
    const uint8_t* rows = inputs + first * Shape::kRowBytes;
    const unsigned votes =
        __ballot_sync(kWholeWarp, has_second_term(rows + lane_index * Shape::kRowBytes) & (first + lane_index < count));
    if (!votes) continue;
    MOE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (votes >> 16 * half & 0xffff) {
        step.template add_two_products<Shape::kRowBytes>(lane, rows + 16 * half * Shape::kRowBytes + sizeof(ByteStep),
                                                         &totals[first / kGroupRoutes][2 * half]);
      }
    }
  }
}

// Adds this warp's strip times the inputs of the block's group to `totals`, a chunk at a time.
// Each term of bf16 is a round of the loop, and the cursor waits for the last.
template <class Step, class Shape>
MOE_DEVICE void multiply_chunks(const Product& product, const typename Shape::Block& block,
                                typename Step::Cursor cursor, typename Shape::Shared& shared,
                                typename Shape::Totals& totals) {
  Fetcher<Shape> fetcher(product, block, cursor.tile());
  MOE_ROLLED
  for (int stage = 0; stage < kStages - 1; ++stage) fetcher.start_next(stage);
  if (threadIdx.x < Shape::kRoutes) shared.routes[threadIdx.x] = with_weight(product, block.route(threadIdx.x));

  const typename Step::Lane lane(Shape::kRowBytes);
  constexpr bool kInBytes = Step::kEncoding != Encoding::kPairs;
  const int count = block.count();
  const int last_term = kInBytes ? 0 : product.inputs.terms() - 1;
  int term = 0;
  int stage = 0;
  MOE_ROLLED
  for (int left = product.inputs.row_bytes(); left > 0; left -= Shape::kChunkBytes) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // every thread's part of this chunk has landed, and none still reads the one before
    fetcher.start_next(stage ? stage - 1 : kStages - 1);
    const uint8_t* inputs = shared.inputs[stage][0];
    stage = stage == kStages - 1 ? 0 : stage + 1;
    MOE_ROLLED
    for (int offset = 0; offset < min(left, Shape::kChunkBytes); offset += Step::kRoundBytes) {
      const Step step(lane, cursor.block(), cursor.step());
      MOE_UNROLL
      for (int first = 0; first < Shape::kRoutes; first += 2 * kProductInputs) {
        if (first && first % Shape::kRun == 0 && first >= count) break;
        step.template add_two_products<Shape::kRowBytes>(
            lane, inputs + first * Shape::kRowBytes + offset,
            &totals[first / kGroupRoutes][first / kProductInputs % kProducts]);
      }
      if constexpr (kInBytes) add_second_terms<Step, Shape>(step, lane, inputs + offset, count, totals);
      if ((term ^= last_term) == 0) cursor.advance();
    }
  }
}

template <class Step, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    multiply_pipelined(const __grid_constant__ Product product) {
  if (Shape::Block::is_spare(product)) return;
  const typename Shape::Block before(product);
  auto& shared = *static_cast<typename Shape::Shared*>(shared_memory());
  typename Shape::Totals totals = {};
  multiply_chunks<Step, Shape>(product, before, before.template cursor<typename Step::Cursor>(), shared, totals);

  // These are found again, since keeping them through the loop would make some codecs spill.
  const typename Shape::Block block(product);
  const auto cursor = block.template cursor<typename Step::Cursor>();
  MOE_ROLLED
  for (int first = 0; first < block.count(); first += kGroupRoutes) {
    __syncthreads();
    // This loop stands in for an index, since registers cannot be indexed.
    MOE_UNROLL
    for (int candidate = 0; candidate < Shape::kRoutes; candidate += kGroupRoutes) {
      if (candidate == first) block.share(totals[candidate / kGroupRoutes], cursor, shared.totals);
    }
    __syncthreads();
    block.finish(shared.totals, shared.routes + first, min(block.count() - first, int{kGroupRoutes}));
  }
}

template <class Step, class Shape>
cudaError_t launch_pipelined(const Product& product, cudaStream_t stream) {
  return launch(multiply_pipelined<Step, Shape>, Shape::Block::grid(product), Shape::kThreads,
                sizeof(typename Shape::Shared), stream, product);
}

}  // namespace moe::gpu
