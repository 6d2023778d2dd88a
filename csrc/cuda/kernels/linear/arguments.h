// The arguments of a linear layer's kernels.
#pragma once

#include "cuda/kernels/arguments.h"

namespace moe::gpu {

// Where a tile's rows belong among the layer's outputs, and the multiplier of their matrix.
struct TilePlace {
  int32_t first_output, rows;
  float multiplier;
};

// The tiles of all the layer's matrices that have one encoding, one after another. One launch serves them all.
struct Section {
  Layout layout;  // with the rows of the whole layer
  const uint8_t* start;
  const TilePlace* places;
  size_t tile_bytes;
  int block_bytes, tiles;

  constexpr const uint8_t* tile(int index) const { return start + index * tile_bytes; }
};

inline constexpr int kEncodedRowMultiple = 8;  // the tensor cores read so many rows of inputs at a time

// Returns the rows of encoded inputs that a call needs.
constexpr int encoded_rows(int tokens) {
  return tokens <= kReproducibleTokens ? tokens : round_up(tokens, kEncodedRowMultiple);
}

// A call's tokens, and each form in which a section takes them.
struct LinearInputs {
  static constexpr int kMostForms = 3;  // floats, and bytes in groups of either size

  Matrix x;
  int tokens, width, count;
  Inputs forms[kMostForms];
};

// The argument of a kernel that multiplies a section, or a part of one.
struct LinearProduct {
  static constexpr int kMostTiles = 65535;  // the height of a grid

  Section section;
  Inputs inputs;
  const float* bias;  // for each of the layer's outputs, or null
  uint8_t* out;
  Dtype out_type;
  int tokens, outputs;
};

// The argument of the kernel that decodes weights, into rows that are padded to whole steps. It takes the `count` rows
// that `ids` names, or without ids, those of `tiles` that are among `count` outputs from `first_output` on.
struct Decoding {
  Section section;
  Matrix ids;
  int first_tile, tiles, first_output, count;
  uint8_t* out;
  Dtype out_type;
};

cudaError_t encode_linear(const LinearInputs&, cudaStream_t);

}  // namespace moe::gpu
