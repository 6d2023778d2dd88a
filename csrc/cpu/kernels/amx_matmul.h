// Multiplies tiles of weights by many inputs, on AMX.
//
// The unit cannot apply scales. So each group of columns is a product of its own, which goes through memory to the
// vector registers while later ones run. For integer codecs, the results are those of Matmul, bit for bit.
#pragma once

#include "cpu/kernels/matmul.h"

namespace moe {

// The operations that AmxMatmul needs for an integer codec.
template <class Codec>
struct AmxIntegers {
  using Steps = IntegerSteps<Codec::kCodes>;
  using Unpacked = typename Steps::Unpacked;
  using Staged = typename Steps::Input;
  static constexpr int kGroups = Steps::kGroups;
  static constexpr int kGroupBytes = Codec::kCodes.group;

  // Returns whether AMX is the faster. A product costs about as much as eight inputs do with VNNI, however few it has.
  static bool suits(const Product& product) { return product.input_count >= 12; }

  static MOE_INLINE void unpack(Block block, int step, BlockWriter out) {
    Steps::template unpack<Centred>(block, step, out);
  }

  static MOE_INLINE void stage(const uint8_t* input, int step, Staged& out) {
    out = reinterpret_cast<const Staged*>(input)[step];
  }

  static MOE_INLINE void start(int slot, const Staged* inputs, Block weights, int group) {
    amx_multiply_bytes(slot, inputs->values + group * kGroupBytes, sizeof(Staged),
                       weights.field(group * kGroupBytes, 4));
  }

  static MOE_INLINE F32 add(F32 total, U32 sums, const Staged& input, Block weights, int group) {
    total = multiply_add(to_float((I32)sums), Unpacked::scale(weights, 0, group) * input.scales[group], total);
    if constexpr (Codec::kCodes.offset)
      total = multiply_add(Unpacked::offset(weights, 0, group), splat(input.sums[group]), total);
    return total;
  }

 private:
  // The codec with its zero subtracted from the codes, so that sums need no seed.
  struct Centred : Codec {
    static MOE_INLINE U32 codes(Block block, int step, int quad) {
      return (U32)((U8)Codec::codes(block, step, quad) - uint8_t{Codec::kCodes.zero});
    }
  };
};

// The operations that AmxMatmul needs for a codec of bf16 weights. Inputs come as fp32, and keep 16 bits as two terms
// of bf16.
template <class Codec>
struct AmxPairs {
  using Unpacked = UnpackedPairs<ScaledFloatCodec<Codec>>;
  static constexpr int kGroups = 1;
  static constexpr int kGroupBytes = 2 * kPairStep;

  struct Staged {
    U32 high, low;
  };

  static bool suits(const Product& product) { return product.input_count >= 8 && product.may_round_differently; }

  static MOE_INLINE void unpack(Block block, int step, BlockWriter out) {
    Unpacked::template unpack<Codec>(block, step, out);
  }

  static MOE_INLINE void stage(const uint8_t* input, int step, Staged& out) {
    const F32 first = load<F32>(input + 2 * step * sizeof(F32));
    const F32 second = load<F32>(input + (2 * step + 1) * sizeof(F32));
    const auto high = [](F32 value) { return as_float((U32)value & 0xffff0000); };
    out = {to_bf16(high(first), high(second)), to_bf16(first - high(first), second - high(second))};
  }

  static MOE_INLINE void start(int slot, const Staged* inputs, Block weights, int) {
    amx_multiply_bf16(slot, &inputs->high, &inputs->low, sizeof(Staged), weights.start);
  }

  static MOE_INLINE F32 add(F32 total, U32 sums, const Staged&, Block weights, int) {
    if constexpr (ScaledFloatCodec<Codec>) return multiply_add(as_float(sums), Unpacked::block_scale(weights), total);
    return total + as_float(sums);
  }
};

// The kernel, for a Kind of AmxIntegers or AmxPairs. Products that do not suit AMX go to Matmul.
template <class Codec, class Kind>
class AmxMatmul {
  using Staged = typename Kind::Staged;
  static constexpr int kStepBytes = kTileRows * Kind::Unpacked::kRowBytes;
  static constexpr int kPanelSteps = kPanelBytes / kStepBytes;
  static_assert(kIntegerStep == kPairStep && kMaxInputs % kAmxInputs == 0);

 public:
  // The panel, and then the same stretch of every input, by block of 16, step and input.
  static constexpr int kScratchBytes = round_up<int>(kPanelBytes + kMaxInputs * kPanelSteps * sizeof(Staged), 64);

  static void run(const Product& product) {
    if (!Kind::suits(product)) return Matmul<Codec>::run(product);
    const AmxShapes shapes(Kind::kGroupBytes);
    AmxMatmul(product).stretches();
  }

 private:
  explicit AmxMatmul(const Product& product) : product_(product) {}

  // Goes through the columns in stretches that fit the panel, and multiplies each tile's stretch by every input.
  void stretches() const {
    const Layout layout = *product_.layout;
    const size_t stride = tile_bytes<Codec>(layout);
    const size_t all_bytes = product_.tile_count * stride;
    const int all_steps = ceil_div(layout.columns, kPairStep);
    const int blocks = ceil_div(product_.input_count, kAmxInputs);
    const int panel_steps = ceil_div(all_steps, ceil_div(all_steps, kPanelSteps));
    // The tiles are read side by side, so it is the next product's that are fetched meanwhile.
    Prefetcher prefetcher(product_.tiles, all_bytes, product_.next_tiles, all_bytes,
                          ceil_div<int>(stride, all_steps * Kind::kGroups * blocks));
    Cursor start = Cursor::at<Codec>(product_.tiles, layout, kPairStep);
    Cursor cursor = start;
    for (int step = 0; step < all_steps; step += panel_steps, start = cursor) {
      const int steps = std::min(panel_steps, all_steps - step);
      stage(step, steps);
      for (int tile = 0; tile < product_.tile_count; ++tile) {
        cursor = start;
        for (int index = 0; index < steps; ++index, cursor.advance()) {
          Kind::unpack({cursor.block + tile * stride, 0, &layout}, cursor.step,
                       {product_.scratch + index * kStepBytes, 0});
        }
        for (int input = 0; input < product_.input_count; input += kAmxInputs) {
          with_count<kAmxInputs / 4>(ceil_div(product_.input_count - input, 4), [&]<int kQuarters>() {
            pass<4 * kQuarters>(tile, input, step > 0, steps, prefetcher);
          });
        }
      }
    }
  }

  // Returns where the scratch has an input's first step.
  Staged* staged(int input, int steps) const {
    return reinterpret_cast<Staged*>(product_.scratch + kPanelBytes) + input / kAmxInputs * kAmxInputs * steps +
           input % kAmxInputs;
  }

  // Returns the input, or the last one in place of those that only complete a quarter of a block.
  int existing(int input) const { return std::min(input, product_.input_count - 1); }

  // Copies a stretch of every input into the scratch, in the form that AMX loads.
  void stage(int first_step, int steps) const {
    for (int input = 0; input < round_up(product_.input_count, 4); ++input) {
      const uint8_t* from = product_.inputs[existing(input)];
      Staged* to = staged(input, steps);
      for (int step = 0; step < steps; ++step) Kind::stage(from, first_step + step, to[step * kAmxInputs]);
    }
  }

  // Multiplies the panel by kCount inputs. With `resume`, it adds to what the outputs hold.
  template <int kCount>
  __attribute__((noinline)) void pass(int tile, int first_input, bool resume, int steps, Prefetcher& shared) const {
    // A product's latency is long, so its sums are stored and used only once later products have started.
    constexpr int kStoreLag = 1;  // in products, as is the next
    constexpr int kUseLag = 4;
    constexpr int kRing = 4;  // products whose sums are in memory
    const auto output = [&](int i) {
      return product_.out + existing(first_input + i) * product_.out_stride + tile * kTileRows;
    };
    const Staged* first = staged(first_input, steps);
    const uint8_t* panel = product_.scratch;
    const auto inputs = [&](unsigned index) { return first + index / Kind::kGroups * kAmxInputs; };
    const auto weights = [&](unsigned index) { return Block{panel + index / Kind::kGroups * kStepBytes, 0, nullptr}; };
    Prefetcher prefetcher = shared;
    F32 totals[kCount];
    MOE_UNROLL
    for (int i = 0; i < kCount; ++i) totals[i] = resume ? load<F32>(output(i)) : F32{};
    U32 sums[kRing][kAmxInputs];
    const unsigned products = steps * Kind::kGroups;
    for (unsigned index = 0; index < products + kUseLag; ++index) {
      if (index < products) {
        prefetcher.tick();
        Kind::start(index % kAmxSlots, inputs(index), weights(index), index % Kind::kGroups);
      }
      if (const unsigned done = index - kStoreLag; done < products) amx_store(done % kAmxSlots, sums[done % kRing]);
      if (const unsigned ready = index - kUseLag; ready < products) {
        MOE_UNROLL
        for (int i = 0; i < kCount; ++i) {
          totals[i] =
              Kind::add(totals[i], sums[ready % kRing][i], inputs(ready)[i], weights(ready), ready % Kind::kGroups);
        }
      }
    }
    MOE_UNROLL
    for (int i = 0; i < kCount; ++i) store(output(i), totals[i]);
    shared = prefetcher;
  }

  const Product product_;
};

}  // namespace moe
