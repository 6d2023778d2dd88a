// The kernel that turns packed rows into plain numbers: a slab for torch to multiply, or an embedding's rows.
#pragma once

#include "cuda/kernels/linear/arguments.h"
#include "cuda/kernels/outputs.h"
#include "cuda/kernels/product/strip.h"

namespace moe::gpu {

inline constexpr int kDecodingThreads = 128;
inline constexpr int kOctetsInStep = kStepColumns / kFloatStep;

// Decodes eight columns of a thread's four rows, but for the rows' own scales and the multiplier.
template <class Codec>
MOE_DEVICE void decode_octet(Block block, int step, int octet, F32 (&columns)[kFloatStep]) {
  if constexpr (IntegerCodec<Codec>) {
    const int group = octet * kFloatStep / Codec::kCodes.group;
    const F32 scale = Codec::scale(block, step, group);
    F32 offset{};
    if constexpr (Codec::kCodes.offset) offset = Codec::offset(block, step, group);
    const U32 quads[2] = {Codec::codes(block, step, 2 * octet), Codec::codes(block, step, 2 * octet + 1)};
    MOE_UNROLL
    for (int column = 0; column < kFloatStep; ++column) {
      // A code in the low bits of kRounder is added to it, which spares a conversion.
      const F32 raised = as_float((quads[column / 4] >> column % 4 * 8 & 255) | same_bits<uint32_t>(kRounder));
      columns[column] = multiply_add(raised - (kRounder + Codec::kCodes.zero), scale, offset);
    }
  } else {
    MOE_UNROLL
    for (int column = 0; column < kFloatStep; ++column)
      columns[column] = Codec::weight(block, kOctetsInStep * step + octet, column);
  }
}

// Writes one row of an octet, times `factor`, at an index that is a multiple of eight.
MOE_DEVICE void store_octet(const Decoding& decoding, int64_t index, const F32 (&columns)[kFloatStep], int row,
                            float factor) {
  const auto value = [&](int column) { return columns[column][row] * factor; };
  if (decoding.out_type == Dtype::kF32) {
    F32* out = reinterpret_cast<F32*>(decoding.out) + index / kLanes;
    out[0] = each_lane(value);
    out[1] = each_lane([&](int column) { return value(kLanes + column); });
  } else {
    reinterpret_cast<U32*>(decoding.out)[index / kFloatStep] = each_lane([&](int pair) {
      return in_16_bits(decoding.out_type, value(2 * pair)) | in_16_bits(decoding.out_type, value(2 * pair + 1)) << 16;
    });
  }
}

// Returns the tile that has an output's row if the section has it at all, and else any tile.
MOE_DEVICE int tile_of(const Section& section, int output) {
  int low = 0;
  int high = section.tiles - 1;
  const int usual = min(output / kTileRows, high);  // in a layer of one matrix
  const TilePlace place = section.places[usual];
  if (place.first_output <= output && output < place.first_output + place.rows) return usual;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (section.places[middle].first_output <= output) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// A block's vector of four rows, which become the output's rows from `first_row` on. Only those from `begin` to before
// `end` are written.
struct DecodedVector {
  int tile, vector;
  int first_row, begin, end;
  float multiplier;
};

MOE_DEVICE DecodedVector vector_of_slab(const Decoding& decoding) {
  const int tile = decoding.first_tile + blockIdx.x / kVectorsPerTile;
  const int vector = blockIdx.x % kVectorsPerTile;
  const TilePlace place = decoding.section.places[tile];
  const int first = place.first_output - decoding.first_output;
  return {tile, vector, first + vector * kLanes, 0, min(decoding.count, first + place.rows), place.multiplier};
}

// Keeps one row, or none if another section has it. An id that names no row of the layer gets NaN.
MOE_DEVICE DecodedVector vector_of_id(const Decoding& decoding) {
  const int index = blockIdx.x;
  const uint8_t* at = decoding.ids.at(index);
  const int64_t id = decoding.ids.type == Dtype::kI64 ? load<int64_t>(at) : load<int32_t>(at);
  if (id < 0 || id >= decoding.section.layout.rows)
    return {0, 0, index, index, index + 1, same_bits<float>(0x7fc00000)};
  const int tile = tile_of(decoding.section, id);
  const TilePlace place = decoding.section.places[tile];
  const int row = int(id) - place.first_output;
  if (row < 0 || row >= place.rows) return {};
  return {tile, row / kLanes, index - row % kLanes, index, index + 1, place.multiplier};
}

// A block takes one vector, and its threads divide the columns.
template <class Codec>
__global__ void __launch_bounds__(kDecodingThreads) decode_rows(const __grid_constant__ Decoding decoding) {
  const Section& section = decoding.section;
  const auto [tile, vector, first_row, begin, end, multiplier] =
      decoding.ids.start ? vector_of_id(decoding) : vector_of_slab(decoding);
  if (begin == end) return;

  constexpr int kStride = kDecodingThreads / kOctetsInStep;
  const int octet = threadIdx.x % kOctetsInStep;
  const int first = threadIdx.x / kOctetsInStep;
  const int steps = ceil_div(section.layout.columns, int{kStepColumns});
  Cursor<Codec> cursor(section.layout, section.block_bytes, section.tile(tile), vector, first, kStride);
  const F32 factors = cursor.scaled(splat(multiplier));
  MOE_ROLLED
  for (int step = first; step < steps; step += kStride, cursor.advance()) {
    F32 columns[kFloatStep];
    decode_octet<Codec>(cursor.block(), cursor.step(), octet, columns);
    MOE_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      if (first_row + row < begin || first_row + row >= end) continue;
      const int64_t index = (int64_t{first_row + row} * steps + step) * kStepColumns + octet * kFloatStep;
      store_octet(decoding, index, columns, row, factors[row]);
    }
  }
}

template <class Codec>
cudaError_t launch_decoding(const Decoding& decoding, cudaStream_t stream) {
  const dim3 blocks(decoding.ids.start ? decoding.count : decoding.tiles * kVectorsPerTile);
  return launch(decode_rows<Codec>, blocks, kDecodingThreads, 0, stream, decoding);
}

}  // namespace moe::gpu
