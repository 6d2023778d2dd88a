#include "cpu/runtime/layer.h"

#include <algorithm>

namespace moe {

Slice::Slice(const LayerSpec& spec, const Share& share) {
  for (const Role role : {kGate, kUp, kDown}) {
    const auto& [kernels, layout, has_bias] = spec.projections[role];
    if (!kernels) continue;
    const int all_rows = layout.rows;
    const auto rows_before = [&](int64_t thread) {
      const int64_t steps = (ceil_div(all_rows, kStepColumns) * thread + spec.threads / 2) / spec.threads;
      return std::min<int>(steps * kStepColumns, all_rows);
    };
    PackedRows& part = parts_[role];
    part.first_row = rows_before(share.first_thread);
    part.rows = rows_before(share.first_thread + share.threads) - part.first_row;
    part.has_bias = has_bias;
    part.tile_bytes = kernels->tile_bytes(layout);
    const size_t tiles = ceil_div(part.rows, kTileRows);
    part.tiles_offset = expert_bytes_;
    part.bias_offset = part.tiles_offset + tiles * part.tile_bytes;
    part.multiplier_offset = part.bias_offset + (has_bias ? tiles * kTileRows * sizeof(float) : 0);
    expert_bytes_ = round_up<size_t>(part.multiplier_offset + sizeof(float), 64);
  }
  bank_ = Pages(spec.experts * expert_bytes_);
  if (share.node != kAnyNode) bank_.prefer_node(share.node);
}

Layer::Layer(const LayerSpec& spec, const Topology& topology) : spec_(spec), crew_(topology.crew(spec.threads)) {
  for (const Share& share : crew_.shares) packed_slices_.push_back(slices_.emplace_back(spec, share).packed());
}

const PackedLayer& Layer::show(int64_t handle, decltype(PackedLayer::forward) forward) {
  return packed_ = {.handle = handle,
                    .forward = forward,
                    .slices = packed_slices_.data(),
                    .slice_count = int(packed_slices_.size()),
                    .experts = spec_.experts,
                    .layouts = {projection(kGate).layout, projection(kUp).layout, projection(kDown).layout},
                    .activation = spec_.activation,
                    .precise = spec_.precise,
                    .weight_on_input = spec_.weight_on_input,
                    .poison = spec_.poison};
}

size_t Layer::bytes() const {
  size_t total = 0;
  for (const Slice& slice : slices_) total += slice.bank().size();
  return total;
}

// Each node's own threads write its slice first, which places it even where the system refuses to be asked.
void Layer::pack(Pool& pool, int expert, Role role, const Source& source, const float* bias, float factor) {
  const ProjectionSpec& own = projection(role);
  pool.run_on_nodes(
      crew_, [&](int share) { return ceil_div(slices_[share].rows(role), kTileRows); },
      [&](int share, int tile, int) {
        const int row = slices_[share].first_row(role) + tile * kTileRows;
        own.kernels->pack_tile(own.layout, source, row / kTileRows, slices_[share].tiles(expert, role, row));
      });
  for (const Slice& slice : slices_) {
    const int row = slice.first_row(role);
    if (own.has_bias) std::copy_n(bias + row, slice.rows(role), slice.bias(expert, role, row));
    slice.multiplier(expert, role) = factor * own.kernels->output_factor;
  }
}

}  // namespace moe
