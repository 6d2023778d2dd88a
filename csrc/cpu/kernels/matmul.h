// Multiplies tiles of weights by inputs. It is written once for every codec and tier.
//
// With few inputs, memory sets the speed: weights are decoded in registers. With many, arithmetic does: a stretch of a
// tile or two is unpacked once into a panel that stays in L1. Both paths do the same operations in the same order for
// each output, so a result does not depend on which one ran.
#pragma once

#include <algorithm>
#include <bit>
#include <type_traits>

#include "cpu/kernel_tables.h"
#include "cpu/kernels/bf16_steps.h"
#include "cpu/kernels/cursor.h"
#include "cpu/kernels/float_steps.h"
#include "cpu/kernels/integer_steps.h"
#include "cpu/kernels/prefetcher.h"

namespace moe {

inline constexpr int kPanelBytes = (kVectorsPerTile == 1 ? 28 : 20) << 10;

// The kind of step that multiplies a codec's weights on this tier.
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
  using Type = Bf16Steps<ScaledFloatCodec<Codec>>;
};
#endif

// Calls function<count>(), or function<kMost>() if that is less.
template <int kMost, class Function>
MOE_INLINE void with_count(int count, Function function) {
  if (count >= kMost) return function.template operator()<kMost>();
  if constexpr (kMost > 1) with_count<kMost - 1>(count, function);
}

// Multiplies the packed tiles of one codec by encoded inputs.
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

  // Adds the products of the inputs' second terms. Call it after the first terms, whichever kernel took those, while
  // the weights are still in a cache.
  static void add_refinements(const Product& product) {
    if constexpr (IntegerCodec<Codec>) {
      const Matmul matmul(product);
      for (int step = 0; step < matmul.steps_; step += kFlagsAtOnce) matmul.add_second_terms_from(step);
    }
  }

 private:
  using Unpacked = typename Steps::Unpacked;
  static constexpr int kPanelStepBytes = kTileRows * Unpacked::kRowBytes;
  // A broadcast input must serve at least two vectors, or loads set the speed.
  static constexpr int kPanelTiles = kVectorsPerTile == 1 ? 2 : 1;
  static constexpr int kPassInputs = kPanelTiles == 1 ? Steps::kInputs : (3 * Steps::kInputs + 3) / 4;  // for registers
  static constexpr int kPrefetchLead = 6144;  // bytes, for a stream of integers or each of two of floats
  static constexpr int kMostSideBySide = 4;
  static constexpr int kFlagsAtOnce = 32;
  static constexpr int kMostSecondTerms = 2;  // that share one decoding of a step
  static constexpr bool kIsMemoryBound = !std::is_base_of_v<BoundByLookUps, Codec>;

  explicit Matmul(const Product& product)
      : product_(product),
        steps_(ceil_div(product.layout->columns, Steps::kColumns)),
        tile_bytes_(tile_bytes<Codec>(*product.layout)) {}

  // Returns an upper bound on the bytes of one step of a tile.
  static MOE_INLINE int most_step_bytes() {
    constexpr int kColumns = kIntegerStep * kKnownSteps<Codec>;
    return kTileRows * Codec::block_bytes(kColumns, Dtype::kF32) * Steps::kColumns / kColumns;
  }

  Cursor start_of(int tile) const {
    return Cursor::at<Codec>(product_.tiles + tile * tile_bytes_, *product_.layout, Steps::kColumns);
  }

  const Input* input(int index) const { return reinterpret_cast<const Input*>(product_.inputs[index]); }

  float* output(int index, int tile, int vector) const {
    return product_.out + index * product_.out_stride + tile * kTileRows + vector * kLanes;
  }

  // The path for few inputs, which decodes weights in registers.
  template <int kCount>
  void direct() const {
    if constexpr (kIsMemoryBound && kCount <= 2) {
      const bool applies = product_.tile_count > 1 && product_.tile_count <= kMostSideBySide;
      if (product_.read_ahead == ReadAhead::kSideBySide && applies) return side_by_side<kCount>();
    }
    constexpr int kStreams = kIsMemoryBound ? std::max(Steps::kStreams / kCount, 1) : 1;
    int tile = 0;
    for (; tile + kStreams <= product_.tile_count; tile += kStreams) direct_tiles<kStreams, kCount>(tile);
    for (; tile < product_.tile_count; ++tile) direct_tiles<1, kCount>(tile);
  }

  // Multiplies kStreams tiles, from `first` on, by kCount inputs.
  template <int kStreams, int kCount>
  __attribute__((noinline)) void direct_tiles(int first) const {
    const Layout layout = *product_.layout;
    const size_t stride = tile_bytes_;
    Cursor cursor = start_of(first);
    // One stream runs on through the following tiles. Each of several ends with its own.
    const size_t range = (kStreams == 1 ? product_.tile_count - first : 1) * stride;
    const bool has_more = kStreams > 1 && first + kStreams < product_.tile_count;
    // The first step of a long block may read its last field.
    const size_t lead = kPrefetchLead / (IntegerCodec<Codec> ? kStreams : ceil_div(kStreams, 2)) +
                        (kKnownSteps<Codec> > 1) * cursor.block_bytes;
    Prefetcher prefetcher(cursor.block, range, has_more ? cursor.block + kStreams * stride : product_.next_tiles,
                          std::min(lead, (kStreams == 1 ? product_.tile_count : 1) * stride), stride / steps_);
    const ReadAhead way = product_.read_ahead;
    const Input* inputs[kCount];
    MOE_UNROLL
    for (int i = 0; i < kCount; ++i) inputs[i] = input(i);

    F32 totals[kStreams][kVectorsPerTile][kCount] = {};
    // Where the steps of a block are constants, so are their shifts.
    constexpr int kRun = kCount == 1 && kIsMemoryBound ? kKnownSteps<Codec> : 1;
    for (int left = steps_; left > 0; left -= kRun) {
      MOE_UNROLL
      for (int step = 0; step < kRun; ++step) {
        prefetcher.template tick<kStreams>(way, most_step_bytes(), stride);
        MOE_UNROLL
        for (int s = 0; s < kStreams; ++s) {
          Steps::template accumulate<Codec>({cursor.block + s * stride, 0, &layout}, kRun > 1 ? step : cursor.step,
                                            inputs, totals[s]);
          if constexpr (kRun > 1) end_step(totals[s]);
        }
        MOE_UNROLL
        for (int i = 0; i < kCount; ++i) ++inputs[i];
      }
      if constexpr (kRun == 1) cursor.advance();
      if constexpr (kRun > 1) cursor.block += cursor.block_bytes;
    }
    MOE_UNROLL
    for (int s = 0; s < kStreams; ++s) write(0, first + s, totals[s]);
  }

  // Multiplies all the tiles together, a step of each in turn. Some CPUs keep more lines in flight for several runs
  // that they prefetch themselves than software can ask for. The tiles take turns in a loop, with their totals in
  // memory, which is faster than unrolling them.
  template <int kCount>
  __attribute__((noinline)) void side_by_side() const {
    constexpr int kRun = kCount == 1 ? kKnownSteps<Codec> : 1;
    constexpr int kFirstLines = 8;
    const Layout layout = *product_.layout;
    const size_t stride = tile_bytes_;
    const int tiles = product_.tile_count;
    Cursor cursor = start_of(0);
    const Input* inputs[kCount];
    MOE_UNROLL
    for (int i = 0; i < kCount; ++i) inputs[i] = input(i);

    F32 totals[kMostSideBySide][kVectorsPerTile][kCount] = {};
    for (int left = steps_; left > 0; left -= kRun) {
      MOE_UNROLL
      for (int step = 0; step < kRun; ++step) {
        // The hardware cannot foresee the next tiles, so the last steps ask for their first lines.
        if (const int line = kFirstLines - left + step; line >= 0)
          Prefetcher::ask_for_line(line, product_.next_tiles, tiles, stride);
        MOE_ROLLED
        for (int tile = 0; tile < tiles; ++tile) {
          Steps::template accumulate<Codec>({cursor.block + tile * stride, 0, &layout}, kRun > 1 ? step : cursor.step,
                                            inputs, totals[tile]);
        }
        MOE_UNROLL
        for (int i = 0; i < kCount; ++i) ++inputs[i];
      }
      if constexpr (kRun == 1) cursor.advance();
      if constexpr (kRun > 1) cursor.block += cursor.block_bytes;
    }
    MOE_ROLLED
    for (int tile = 0; tile < tiles; ++tile) write(0, tile, totals[tile]);
  }

  // Makes the compiler finish a step here. Otherwise it would keep loads for later steps and put sums off, until it
  // runs out of registers.
  static MOE_INLINE void end_step(F32 (&totals)[kVectorsPerTile][1]) {
    MOE_UNROLL
    for (auto& total : totals) hide_from_optimizer(total[0]);
    asm volatile("" ::: "memory");
  }

  const Input* second_term(int index, int step) const {
    return reinterpret_cast<const Input*>(product_.inputs[index] + product_.refinements.terms) + step;
  }

  // Returns a bit for each step from `first_step` on at which the input has a second term.
  uint32_t second_terms_of(int index, int first_step) const {
    constexpr uint64_t kLowBits = 0x0101010101010101;
    constexpr uint64_t kGatherBits = 0x0102040810204080;
    const uint8_t* flags = product_.inputs[index] + product_.refinements.flags + first_step;
    const int count = std::min(kFlagsAtOnce, steps_ - first_step);
    uint32_t bits = 0;
    for (int first = 0; first < count; first += 8)
      bits |= (load<uint64_t>(flags + first) & kLowBits) * kGatherBits >> 56 << first;
    return bits & ~0u >> (kFlagsAtOnce - count);
  }

  // Adds the second terms of kFlagsAtOnce steps. Tokens mostly have their outliers in the same channels, so this goes
  // by step, and inputs share its decoding.
  void add_second_terms_from(int first_step) const {
    static_assert(kMaxInputs <= UINT8_MAX);
    uint8_t members[kFlagsAtOnce][kMaxInputs];  // for each step, the inputs that have a second term there
    uint8_t counts[kFlagsAtOnce] = {};
    uint32_t any = 0;
    for (int index = 0; index < product_.input_count; ++index) {
      uint32_t steps = second_terms_of(index, first_step);
      for (any |= steps; steps; steps &= steps - 1) {
        const int bit = std::countr_zero(steps);
        members[bit][counts[bit]++] = index;
        __builtin_prefetch(second_term(index, first_step + bit)->values);
        __builtin_prefetch(second_term(index, first_step + bit)->seeds);
      }
    }
    const Cursor cursor = start_of(0);
    for (; any; any &= any - 1) {
      const int bit = std::countr_zero(any);
      const int step = first_step + bit;
      const uint8_t* block = cursor.block + step / cursor.block_steps * cursor.block_bytes;
      for (int done = 0; done < counts[bit]; done += kMostSecondTerms) {
        with_count<kMostSecondTerms>(counts[bit] - done, [&]<int kCount>() {
          add_second_terms<kCount>(members[bit] + done, step, block, step % cursor.block_steps);
        });
      }
    }
  }

  // Adds one step's second terms of kCount inputs, in every tile. `block` is the first tile's block that holds the
  // step.
  template <int kCount>
  MOE_INLINE void add_second_terms(const uint8_t* indices, int step, const uint8_t* block, int step_in_block) const {
    const Layout layout = *product_.layout;  // copies, which the stores below cannot alias
    const size_t stride = tile_bytes_;
    const int rows = product_.tile_count * kTileRows;
    const Input* terms[kCount];
    float* sums[kCount];
    MOE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      terms[i] = second_term(indices[i], step);
      sums[i] = output(indices[i], 0, 0);
    }
    for (int row = 0; row < rows; row += kTileRows, block += stride) {
      F32 totals[kVectorsPerTile][kCount];
      MOE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        MOE_UNROLL
        for (int v = 0; v < kVectorsPerTile; ++v) totals[v][i] = load<F32>(sums[i] + row + v * kLanes);
      }
      Steps::template accumulate<Codec>({block, 0, &layout}, step_in_block, terms, totals);
      MOE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        MOE_UNROLL
        for (int v = 0; v < kVectorsPerTile; ++v) store(sums[i] + row + v * kLanes, totals[v][i]);
      }
    }
  }

  // The path for many inputs, which unpacks weights into a panel.
  void through_panels() const {
    const int together = product_.tile_count / kPanelTiles * kPanelTiles;
    if (together) panels<kPanelTiles>(0, together);
    if (kPanelTiles > 1 && together < product_.tile_count) panels<1>(together, product_.tile_count);
  }

  // The part of one or two tiles that is in the panel.
  struct Stretch {
    int tile, first_step, steps;
    Cursor cursor;  // at the first step that has not been unpacked
    Prefetcher prefetcher;
  };

  // Multiplies a range of tiles, kTiles at a time, in passes of a few inputs over each panel.
  template <int kTiles>
  void panels(int first_tile, int end_tile) const {
    const int panel_steps = ceil_div(steps_, ceil_div(steps_, kPanelBytes / (kTiles * kPanelStepBytes)));
    const int inputs = product_.input_count;
    const int passes = ceil_div(inputs, kPassInputs);
    const int step_bytes = kTiles * tile_bytes_ / steps_;
    // While the passes go over one panel, they fetch the weights of the next. Several tiles are read side by side
    // but fetched in order, which takes a lead of all of them.
    const Prefetcher prefetcher(start_of(first_tile).block, (end_tile - first_tile) * tile_bytes_, product_.next_tiles,
                                (kTiles == 1 ? panel_steps : steps_) * step_bytes, ceil_div(step_bytes, passes));
    // Even shares: a pass with a single input would cost far more than its part.
    const int first_count = inputs > passes * (kPassInputs - 1) ? kPassInputs : kPassInputs - 1;
    const int share = (inputs - first_count) / (passes - 1);
    const int larger_shares = (inputs - first_count) % (passes - 1);
    for (Stretch stretch{first_tile, 0, 0, {}, prefetcher}; stretch.tile < end_tile; stretch.tile += kTiles) {
      stretch.cursor = start_of(stretch.tile);
      for (stretch.first_step = 0; stretch.first_step < steps_; stretch.first_step += panel_steps) {
        stretch.steps = std::min(panel_steps, steps_ - stretch.first_step);
        first_count == kPassInputs ? panel_pass<kTiles, kPassInputs, true>(stretch, 0)
                                   : panel_pass<kTiles, kPassInputs - 1, true>(stretch, 0);
        for (int pass = 1, done = first_count; pass < passes; ++pass) {
          const int count = share + (pass <= larger_shares);
          with_count<kPassInputs>(count, [&]<int kCount>() { panel_pass<kTiles, kCount, false>(stretch, done); });
          done += count;
        }
      }
    }
  }

  // Multiplies the panel by kCount inputs. The first pass also fills the panel, a step ahead of itself, so that
  // decoding overlaps multiplying.
  template <int kTiles, int kCount, bool kFills>
  __attribute__((noinline)) void panel_pass(Stretch& shared, int first_input) const {
    constexpr int kStepBytes = kTiles * kPanelStepBytes;
    Stretch stretch = shared;  // copies, which the stores below cannot alias
    const Layout layout = *product_.layout;
    const size_t stride = tile_bytes_;
    const Input *inputs[kCount], *next_inputs[kCount];
    F32 totals[kTiles * kVectorsPerTile][kCount];
    MOE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      inputs[i] = input(first_input + i) + stretch.first_step;
      const int next = first_input + kCount + i;
      const int wrapped = next - product_.input_count;
      next_inputs[i] = (wrapped < 0 ? input(next) : input(wrapped) + stretch.steps) + stretch.first_step;
      MOE_UNROLL
      for (int v = 0; v < kTiles * kVectorsPerTile; ++v) {
        const float* out = output(first_input + i, stretch.tile, v);
        totals[v][i] = stretch.first_step ? load<F32>(out) : F32{};
        if (!stretch.first_step && v % kVectorsPerTile == 0) __builtin_prefetch(out, 1);
      }
    }
    uint8_t* const panel = product_.scratch;
    for (int step = -kFills; step < stretch.steps; ++step) {
      if (kFills && step + 1 < stretch.steps) {
        for (int tile = 0; tile < kTiles; ++tile) {
          unpack({stretch.cursor.block + tile * stride, 0, &layout}, stretch.cursor.step,
                 panel + (step + 1) * kStepBytes + tile * kPanelStepBytes);
        }
        stretch.cursor.advance();
      }
      if (step < 0) continue;
      // In a long prompt, the first tile finds its inputs outside L2.
      if (stretch.tile == 0 && step * sizeof(Input) % 64 < sizeof(Input)) {
        MOE_UNROLL
        for (int i = 0; i < kCount; ++i) __builtin_prefetch(next_inputs[i] + step);
      }
      stretch.prefetcher.tick();
      Steps::template accumulate<Unpacked>({panel + step * kStepBytes, 0, nullptr}, 0, inputs, totals);
      MOE_UNROLL
      for (int i = 0; i < kCount; ++i) ++inputs[i];
    }
    write(first_input, stretch.tile, totals);
    shared.prefetcher = stretch.prefetcher;
    if (kFills) shared.cursor = stretch.cursor;
  }

  static MOE_INLINE void unpack(Block block, int step, uint8_t* out) {
    MOE_UNROLL
    for (block.row = 0; block.row < kTileRows; block.row += kLanes)
      Steps::template unpack<Codec>(block, step, {out, block.row});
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
