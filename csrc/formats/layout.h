// The packed layout, which is the same for every format and device.
//
// A matrix is cut into tiles of 16 rows, and a tile into blocks of columns. A codec describes one row's share of a
// block as fields of 1, 2 or 4 bytes. The tile stores each field for its 16 rows side by side, so the field of
// `width` bytes at `offset` lies at 16 * offset + row * width, and a vector load yields one row in each lane.
#pragma once

#include "common/base.h"

namespace moe {

inline constexpr int kTileRows = 16;

// The shape of a packed matrix, and what its codec needs to know of its encoding.
struct Layout {
  int32_t rows;
  int32_t columns;
  int32_t block_columns;    // the last block of a row may have fewer
  Dtype scale_type;         // for the formats whose scales keep the checkpoint's type
  const uint8_t* codebook;  // see moe_plugin/core/formats/codebooks.py
};

// One row of a block as the checkpoint stores it.
struct SourceBlock {
  const uint8_t* data;  // the start of the row, here and below
  const uint8_t* scales;
  const uint8_t* zero_points;
  int index;
  int first_column;
  int columns;
  Dtype scale_type;
  const uint8_t* codebook;
};

// Writes one row's fields into a block that starts out as zeros.
struct BlockWriter {
  uint8_t* block;
  int row;

  template <class Field>
  MOE_INLINE void put(int offset, Field value) const {
    store(block + kTileRows * offset + row * sizeof(Field), value);
  }

  // Writes a field of 4 bytes for consecutive rows, from a vector.
  template <class Vector>
  MOE_INLINE void put_lanes(int offset, Vector lanes) const {
    store(block + kTileRows * offset + 4 * row, lanes);
  }

  // Copies `bytes` as consecutive fields. The last may be incomplete.
  template <class Field>
  MOE_INLINE void copy(int offset, const uint8_t* from, int bytes) const {
    constexpr int kWidth = sizeof(Field);
    int done = 0;
    for (; done + kWidth <= bytes; done += kWidth) put(offset + done, load<Field>(from + done));
    if (done < bytes) std::memcpy(block + kTileRows * (offset + done) + row * kWidth, from + done, bytes - done);
  }

  // Writes the block's scale at offset 0, in the checkpoint's type, and returns its width.
  MOE_INLINE int put_scale(const SourceBlock& source) const {
    const int width = size_of(source.scale_type);
    const uint8_t* scale = source.scales + source.index * width;
    width == 4 ? put(0, load<uint32_t>(scale)) : put(0, load<uint16_t>(scale));
    return width;
  }
};

}  // namespace moe
