#pragma once

#include <algorithm>

#include "cpu/runtime/layer.h"

namespace moe {

// Writes one projection of one expert into its slot, whose bytes are zeros. Each node's own threads write its slice
// first, which places it even where the system refuses to be asked.
inline void pack(Pool& pool, int threads, const PackedExperts& experts, int slot, Role role,
                 const CodecKernels& kernels, const Source& source, const float* bias, float multiplier) {
  const Crew crew = pool.topology().crew(threads);
  const auto tiles = strips_by_share(experts, role, crew, kTileRows);
  pool.run_on_nodes(
      crew, [&](int share) { return int(tiles[share].size()); },
      [&](int share, int index, int) {
        const auto& [slice, row, rows] = tiles[share][index];
        kernels.pack_tile(experts.layouts[role], source, row / kTileRows, slice.tiles(slot, role, row));
      });
  for (const PackedSlice& slice : experts.slices()) {
    const PackedRows& part = slice.parts[role];
    if (part.has_bias) std::copy_n(bias + part.first_row, part.rows, slice.bias(slot, role, part.first_row));
    slice.multiplier(slot, role) = multiplier * kernels.output_factor;
  }
}

}  // namespace moe
