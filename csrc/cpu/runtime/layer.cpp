#include "cpu/runtime/layer.h"

#include <algorithm>

namespace moe {

Layer::Layer(const LayerSpec& spec) : spec_(spec) {
  for (const Role role : {kGate, kUp, kDown}) {
    if (!spec.projections[role].kernels) continue;
    Projection& projection = projections_[role];
    static_cast<ProjectionSpec&>(projection) = spec.projections[role];
    projection.terms = spec.precise && projection.kernels->encoding_is_lossy ? 2 : 1;
    projection.tile_bytes = projection.kernels->tile_bytes(projection.layout);
    const size_t tiles = projection.tile_count();
    projection.tiles_offset = expert_bytes_;
    projection.bias_offset = projection.tiles_offset + tiles * projection.tile_bytes;
    projection.multiplier_offset =
        projection.bias_offset + (projection.has_bias ? tiles * kTileRows * sizeof(float) : 0);
    expert_bytes_ = round_up<size_t>(projection.multiplier_offset + sizeof(float), 64);
  }
  bank_ = Pages(spec.experts * expert_bytes_);
}

void Layer::pack(Pool& pool, int expert, Role role, const Source& source, const float* bias_values, float factor) {
  const Projection& projection = projections_[role];
  pool.run(spec_.threads, projection.tile_count(), [&](int tile, int) {
    projection.kernels->pack_tile(projection.layout, source, tile, tiles(expert, role, tile * kTileRows));
  });
  if (projection.has_bias) std::copy_n(bias_values, projection.layout.rows, bias(expert, role, 0));
  multiplier(expert, role) = factor * projection.kernels->output_factor;
}

}  // namespace moe
