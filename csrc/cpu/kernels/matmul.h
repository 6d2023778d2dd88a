// Tiles times inputs, written once for every codec and tier.
//
// With few inputs, memory sets the speed: weights are decoded in registers, from several tiles at once. With many,
// arithmetic does: a stretch of a tile or two is unpacked once into a panel that stays in L1. Both paths do the same
// operations in the same order for each output, so a result does not depend on which one ran.
#pragma once

#include <algorithm>

#include "cpu/kernel_tables.h"
#include "cpu/kernels/bf16_steps.h"
#include "cpu/kernels/cursor.h"
#include "cpu/kernels/float_steps.h"
#include "cpu/kernels/integer_steps.h"
#include "cpu/kernels/prefetcher.h"

namespace moe {

inline constexpr int kPanelBytes = 20 << 10;

template <class Codec>
struct StepsOf {
  using Type = FloatSteps;
};
template <IntegerCodec Codec>
struct StepsOf<Codec> {
  using Type = IntegerSteps<Codec::kCodes>;
};
#ifdef MOE_BF16_DOT
template <PairCodec Codec>
struct StepsOf<Codec> {
  using Type = Bf16Steps<ScaledPairCodec<Codec>>;
};
#endif

// Calls function<count>(), or function<kMost>() if that is less.
template <int kMost, class Function>
MOE_INLINE void with_count(int count, Function function) {
  if (count >= kMost) return function.template operator()<kMost>();
  if constexpr (kMost > 1) with_count<kMost - 1>(count, function);
}

template <class Codec>
class Matmul {
 public:
  using Steps = typename StepsOf<Codec>::Type;
  using Input = typename Steps::Input;

  static constexpr int kScratchBytes = kPanelBytes;

  static void run(const Product& product) {
    const Matmul matmul(product);
    if (product.input_count > Steps::kInputs) return matmul.through_panels();
    with_count<Steps::kInputs>(product.input_count, [&]<int kCount>() { matmul.direct<kCount>(); });
  }

 private:
  using Unpacked = typename Steps::Unpacked;
  static constexpr int kPanelStepBytes = kTileRows * Unpacked::kRowBytes;
  // A broadcast input must serve at least two vectors, or loads set the speed.
  static constexpr int kPanelTiles = kVectorsPerTile == 1 ? 2 : 1;
  static constexpr int kPassInputs = kPanelTiles == 1 ? Steps::kInputs : (3 * Steps::kInputs + 3) / 4;  // for registers
  static constexpr int kPrefetchLead = 8192;  // bytes, over all streams

  explicit Matmul(const Product& product)
      : product_(product),
        steps_(ceil_div(product.layout->columns, Steps::kColumns)),
        tile_bytes_(tile_bytes<Codec>(*product.layout)) {}

  Cursor start_of(int tile) const {
    return Cursor::at<Codec>(product_.tiles + tile * tile_bytes_, *product_.layout, Steps::kColumns);
  }

  float* output(int input, int tile, int vector) const {
    return product_.out + input * product_.out_stride + tile * kTileRows + vector * kLanes;
  }

  template <int kCount>
  void direct() const {
    constexpr int kStreams = std::max(Steps::kStreams / kCount, 1);
    int tile = 0;
    for (; tile + kStreams <= product_.tile_count; tile += kStreams) direct_tiles<kStreams, kCount>(tile);
    for (; tile < product_.tile_count; ++tile) direct_tiles<1, kCount>(tile);
  }

  template <int kStreams, int kCount>
  __attribute__((noinline)) void direct_tiles(int first) const {
    const Layout layout = *product_.layout;
    const size_t stride = tile_bytes_;
    Cursor cursor = start_of(first);
    const uint8_t* next =
        first + kStreams < product_.tile_count ? cursor.block + kStreams * stride : product_.next_tiles;
    Prefetcher prefetcher(cursor.block, stride, next, kPrefetchLead / kStreams, stride / steps_);
    const Input* inputs[kCount];
    MOE_UNROLL
    for (int i = 0; i < kCount; ++i) inputs[i] = reinterpret_cast<const Input*>(product_.inputs[i]);

    F32 totals[kStreams][kVectorsPerTile][kCount] = {};
    for (int left = steps_; left > 0; --left, cursor.advance()) {
      prefetcher.template tick<kStreams, MOE_STREAMING_LOCALITY>(stride);
      MOE_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        Steps::template accumulate<Codec>({cursor.block + s * stride, 0, &layout}, cursor.step, inputs, totals[s]);
      }
      MOE_UNROLL
      for (int i = 0; i < kCount; ++i) ++inputs[i];
    }
    MOE_UNROLL
    for (int s = 0; s < kStreams; ++s) write(0, first + s, totals[s]);
  }

  void through_panels() const {
    const int together = product_.tile_count / kPanelTiles * kPanelTiles;
    if (together) panels<kPanelTiles>(0, together);
    if (kPanelTiles > 1 && together < product_.tile_count) panels<1>(together, product_.tile_count);
  }

  template <int kTiles>
  void panels(int first_tile, int end_tile) const {
    const int panel_steps = ceil_div(steps_, ceil_div(steps_, kPanelBytes / (kTiles * kPanelStepBytes)));
    const int passes = ceil_div(product_.input_count, kPassInputs);
    const int step_bytes = kTiles * tile_bytes_ / steps_;
    // While the passes go over one panel, they fetch the weights of the next. Several tiles are read side by side
    // but fetched in order, which takes a lead of all of them.
    Prefetcher prefetcher(start_of(first_tile).block, (end_tile - first_tile) * tile_bytes_, product_.next_tiles,
                          (kTiles == 1 ? panel_steps : steps_) * step_bytes, ceil_div(step_bytes, passes));
    for (int tile = first_tile; tile < end_tile; tile += kTiles) {
      Cursor cursor = start_of(tile);
      for (int step = 0; step < steps_; step += panel_steps) {
        const int steps = std::min(panel_steps, steps_ - step);
        cursor = unpack_panel<kTiles>(cursor, steps);
        // Even shares: a pass with a single input would cost far more than its part.
        for (int pass = 0, input = 0; pass < passes; ++pass) {
          const int count = ceil_div(product_.input_count - input, passes - pass);
          with_count<kPassInputs>(
              count, [&]<int kCount>() { panel_pass<kTiles, kCount>(tile, input, step, steps, prefetcher); });
          input += count;
        }
      }
    }
  }

  template <int kTiles>
  __attribute__((noinline)) Cursor unpack_panel(Cursor cursor, int steps) const {
    const Layout layout = *product_.layout;
    for (uint8_t* out = product_.scratch; steps > 0; --steps, cursor.advance()) {
      for (int tile = 0; tile < kTiles; ++tile, out += kPanelStepBytes) {
        MOE_UNROLL
        for (int row = 0; row < kTileRows; row += kLanes) {
          Steps::template unpack<Codec>({cursor.block + tile * tile_bytes_, row, &layout}, cursor.step, {out, row});
        }
      }
    }
    return cursor;
  }

  template <int kTiles, int kCount>
  __attribute__((noinline)) void panel_pass(int tile, int first_input, int first_step, int steps,
                                            Prefetcher& shared) const {
    Prefetcher prefetcher = shared;
    const Input* inputs[kCount];
    F32 totals[kTiles * kVectorsPerTile][kCount];
    MOE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      inputs[i] = reinterpret_cast<const Input*>(product_.inputs[first_input + i]) + first_step;
      MOE_UNROLL
      for (int v = 0; v < kTiles * kVectorsPerTile; ++v)
        totals[v][i] = first_step ? load<F32>(output(first_input + i, tile, v)) : F32{};
    }
    for (const uint8_t* panel = product_.scratch; steps > 0; --steps, panel += kTiles * kPanelStepBytes) {
      prefetcher.template tick<1>(0);
      Steps::template accumulate<Unpacked>({panel, 0, nullptr}, 0, inputs, totals);
      MOE_UNROLL
      for (int i = 0; i < kCount; ++i) ++inputs[i];
    }
    write(first_input, tile, totals);
    shared = prefetcher;
  }

  template <int kVectors, int kCount>
  MOE_INLINE void write(int first_input, int tile, const F32 (&totals)[kVectors][kCount]) const {
    MOE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      MOE_UNROLL
      for (int v = 0; v < kVectors; ++v) store(output(first_input + i, tile, v), totals[v][i]);
    }
  }

  const Product product_;
  const int steps_;
  const size_t tile_bytes_;
};

}  // namespace moe
