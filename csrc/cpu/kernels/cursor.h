// Finds a codec's blocks and steps within a tile.
#pragma once

#include "cpu/kernel_tables.h"
#include "formats/codec.h"

namespace moe {

// Returns the bytes of a block of that many columns, for all rows of a tile.
template <class Codec>
size_t block_bytes(const Layout& layout, int columns) {
  return columns ? size_t{kTileRows} * Codec::block_bytes(columns, layout.scale_type) : 0;
}

template <class Codec>
size_t tile_bytes(const Layout& layout) {
  return kTileRows * kRowPrefix<Codec> +
         layout.columns / layout.block_columns * block_bytes<Codec>(layout, layout.block_columns) +
         block_bytes<Codec>(layout, layout.columns % layout.block_columns);
}

// Walks along a tile, step by step.
struct Cursor {
  const uint8_t* block;
  size_t block_bytes;
  int block_steps;
  int step = 0;

  template <class Codec>
  static Cursor at(const uint8_t* tile, const Layout& layout, int step_columns) {
    return {tile + kTileRows * kRowPrefix<Codec>, moe::block_bytes<Codec>(layout, layout.block_columns),
            ceil_div(layout.block_columns, step_columns)};
  }

  MOE_INLINE void advance() {
    if (++step < block_steps) return;
    step = 0;
    block += block_bytes;
  }
};

}  // namespace moe
