#include "cpu/runtime/layer.h"

#include <algorithm>
#include <utility>

namespace moe {

std::vector<std::vector<Strip>> strips_by_share(const PackedExperts& experts, Role role, const Crew& crew,
                                                int strip_rows) {
  const int64_t steps = ceil_div(experts.layouts[role].rows, kStepColumns);
  const auto rows_before = [&](int thread) -> int {
    return (steps * thread + crew.threads / 2) / crew.threads * kStepColumns;
  };
  std::vector<std::vector<Strip>> strips;
  for (const Share& share : crew.shares) {
    std::vector<Strip>& own = strips.emplace_back();
    own.reserve(ceil_div(experts.layouts[role].rows, strip_rows));
    for (const PackedSlice& slice : experts.slices()) {
      const PackedRows& part = slice.parts[role];
      const int end = std::min(rows_before(share.first_thread + share.threads), part.first_row + part.rows);
      for (int row = std::max(rows_before(share.first_thread), part.first_row); row < end; row += strip_rows)
        own.push_back({slice, row, std::min(strip_rows, end - row)});
    }
  }
  return strips;
}

Division::Division(const PackedExperts& experts, Crew crew) : crew_(std::move(crew)) {
  for (const Role role : {kUp, kDown}) {
    for (const Cut cut : {kWhole, kHalves, kTiles}) {
      const int rows = std::max(kStripRows >> cut, role == kUp ? kStepColumns : kTileRows);
      strips_[role == kDown][cut] = strips_by_share(experts, role, crew_, rows);
    }
  }
}

Layer::Layer(const CpuLayerSpec& spec, const Topology& topology)
    : spec_(spec),
      decoding_(spec.experts, topology.crew(spec.threads - spec.idle_while_decoding)),
      prompts_(spec.experts, topology.crew(spec.threads)) {}

// With too few tasks, threads stand idle at the end of a phase. A prompt gains more than decoding does from long
// strips.
Cut Layer::cut(Role role, int64_t tasks_per_strip, int64_t tokens) const {
  const bool is_decoding = tokens <= kReproducibleTokens;
  const int threads = division(tokens).crew().threads;
  const int64_t rows_a_task = layout(role).rows * tasks_per_strip / ((is_decoding ? 12 : 4) * threads);
  return rows_a_task >= kStripRows ? kWhole : rows_a_task >= kStripRows / 2 || !is_decoding ? kHalves : kTiles;
}

}  // namespace moe
