#include "cpu/experts/layer.h"

#include <algorithm>
#include <utility>

namespace moe {
namespace {

MatrixProduct product_of(const CpuLayerSpec& spec, Role role) {
  return {spec.experts.matrix(role), spec.kernels[role], spec.computation.precise};
}

}  // namespace

Division::Division(const PackedExperts& experts, ThreadGroup thread_group) : thread_group_(std::move(thread_group)) {
  for (const Role role : {kUp, kDown}) {
    for (const Cut cut : {kWhole, kHalves, kTiles}) {
      const int rows = std::max(kStripRows >> cut, role == kUp ? kStepColumns : kTileRows);
      strips_[role == kDown][cut] = strips_by_share(experts.matrix(role), thread_group_, rows);
    }
  }
}

Layer::Layer(const CpuLayerSpec& spec, const Topology& topology)
    : spec_(spec),
      products_{product_of(spec, kGate), product_of(spec, kUp), product_of(spec, kDown)},
      division_(spec.experts, topology.thread_group(spec.threads)) {}

// With too few tasks, threads stand idle at the end of a phase. A prompt gains more than decoding does from long
// strips.
Cut Layer::cut(Role role, int64_t tasks_per_strip, int64_t tokens) const {
  const bool is_decoding = tokens <= kReproducibleTokens;
  const int64_t rows_a_task = layout(role).rows * tasks_per_strip / ((is_decoding ? 12 : 4) * spec_.threads);
  if (rows_a_task >= kStripRows) return kWhole;
  return rows_a_task >= kStripRows / 2 || !is_decoding ? kHalves : kTiles;
}

}  // namespace moe
