// The tier for Sapphire Rapids and later. An AMX product is 16 inputs by the 16 rows of a tile, and runs in one of four
// slots.
#pragma once

#include "cpu/isa/x86_512_bf16.h"

#define MOE_AMX

namespace moe {

inline constexpr int kAmxInputs = 16;
inline constexpr int kAmxSlots = 4;

// Tells the compiler that the memory at these addresses is used here, which GCC's intrinsics do not.
MOE_INLINE void amx_barrier(const void* first, const void* second = nullptr) {
  asm volatile("" : : "r"(first), "r"(second) : "memory");
}

// Configures the tile registers for as long as it lives: 0-3 hold sums, 4-5 inputs and 6-7 weights. It restores the
// thread's earlier shapes, since torch caches them.
class AmxShapes {
 public:
  explicit AmxShapes(int input_bytes) {
    amx_barrier(&saved_);
    _tile_storeconfig(&saved_);
    Config config{};
    config.palette = 1;
    for (int index = 0; index < 8; ++index) {
      config.row_bytes[index] = index == 4 || index == 5 ? input_bytes : 64;
      config.rows[index] = index >= 6 ? input_bytes / 4 : kAmxInputs;
    }
    apply(config);
  }
  ~AmxShapes() { apply(saved_); }

 private:
  struct alignas(64) Config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };

  static void apply(const Config& config) {
    amx_barrier(&config);
    _tile_loadconfig(&config);
    amx_barrier(&config);
  }

  Config saved_{};
};

// Runs `action` on a slot's registers. The intrinsics take register numbers only as literals.
#define MOE_IN_SLOT(slot, action) \
  switch (slot) {                 \
    case 0:                       \
      action(0, 4, 6);            \
      break;                      \
    case 1:                       \
      action(1, 5, 7);            \
      break;                      \
    case 2:                       \
      action(2, 4, 6);            \
      break;                      \
    default:                      \
      action(3, 5, 7);            \
      break;                      \
  }

// Starts a product of signed bytes. Weights are rows of 64 bytes: a quad for each row of the tile.
MOE_INLINE void amx_multiply_bytes(int slot, const void* inputs, long stride, const void* weights) {
  amx_barrier(inputs, weights);
#define MOE_ACTION(sums, left, right) \
  _tile_zero(sums);                   \
  _tile_loadd(left, inputs, stride);  \
  _tile_loadd(right, weights, 64);    \
  _tile_dpbssd(sums, left, right)
  MOE_IN_SLOT(slot, MOE_ACTION)
#undef MOE_ACTION
}

// Starts a product of bf16, where each input is the sum of two terms. It takes subnormal numbers as zero.
MOE_INLINE void amx_multiply_bf16(int slot, const void* high, const void* low, long stride, const void* weights) {
  amx_barrier(high, weights);
#define MOE_ACTION(sums, left, right) \
  _tile_zero(sums);                   \
  _tile_loadd(right, weights, 64);    \
  _tile_loadd(4, low, stride);        \
  _tile_dpbf16ps(sums, 4, right);     \
  _tile_loadd(5, high, stride);       \
  _tile_dpbf16ps(sums, 5, right)
  MOE_IN_SLOT(slot, MOE_ACTION)
#undef MOE_ACTION
}

// Writes a slot's sums, as a vector for each input.
MOE_INLINE void amx_store(int slot, U32* out) {
  amx_barrier(out);
#define MOE_ACTION(sums, left, right) _tile_stored(sums, out, 64)
  MOE_IN_SLOT(slot, MOE_ACTION)
#undef MOE_ACTION
  amx_barrier(out);
}

#undef MOE_IN_SLOT

}  // namespace moe
