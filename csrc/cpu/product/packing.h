// Packs a matrix on the pool's threads.
#pragma once

#include <algorithm>

#include "cpu/kernel_tables.h"
#include "cpu/product/strips.h"
#include "cpu/threads/pool.h"

namespace moe {

// Writes a matrix into a slot whose bytes are zeros. Each node's own threads write its slice first, which places the
// pages there even where the system refuses to be asked.
inline void pack(Pool& pool, int threads, const PackedMatrix& matrix, int slot, const CodecKernels& kernels,
                 const Source& source, const float* bias, float multiplier) {
  const ThreadGroup thread_group = pool.topology().thread_group(threads);
  const auto tiles = strips_by_share(matrix, thread_group, kTileRows);
  pool.run_on_nodes(
      thread_group, [&](int share) { return int(tiles[share].size()); },
      [&](int share, int index, int) {
        const Strip& tile = tiles[share][index];
        uint8_t* const target = matrix.slices[tile.slice].tiles(slot, tile.first_row);
        kernels.pack_tile(matrix.layout, source, tile.first_row / kTileRows, target);
      });
  for (const MatrixSlice& slice : matrix.slices) {
    const PackedRows& part = slice.part;
    if (part.has_bias) std::copy_n(bias + part.first_row, part.rows, slice.bias(slot, part.first_row));
    slice.multiplier(slot) = multiplier * kernels.output_factor;
  }
}

}  // namespace moe
