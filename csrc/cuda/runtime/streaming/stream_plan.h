// Decides which of the CPU's experts a long batch copies to the GPU and runs there, which is called streaming.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "common/expert_cache.h"

namespace moe::gpu {

// A request to keep an expert on the GPU, in the slot of the evicted one, if it is streamed anyway. The CPU must have
// every expert.
struct Keep {
  int32_t expert, evicted, slot;
  bool is_kept;  // set by the call, if it did keep the expert
};

// What a caller says about streaming in one call.
struct Streaming {
  double break_even_routes = 0;  // that the CPU runs while one expert is copied; zero forbids streaming
  std::span<Keep> keeps;
};

// Which of the CPU's experts go through the GPU for one batch, in loads that each fill a buffer. Nothing that an
// earlier call left in a buffer changes it, since where a route runs decides its last bits.
struct StreamPlan {
  // Attention takes at least as long as an expert's copy for so many tokens, in the models of 30B to 1T weights.
  static constexpr int kTokensPerCopy = 256;

  // The experts that fill a buffer once.
  struct Load {
    std::vector<int> slots;     // in the CPU's bank
    std::vector<int32_t> rows;  // the tokens that use them
  };

  std::vector<Load> loads;
  std::vector<int> slots;    // of all loads
  std::vector<int> load_of;  // by slot, or -1
  int routes = 0;
  int head_start;  // the experts that can be copied during the attention before such a batch

  // Copying an expert takes as long as the CPU takes for `break_even_routes`, and both go on at once. So the busiest
  // experts are streamed, for as long as that shortens the longer of the two. The link has a head start, since it fills
  // the buffers during attention. With a cache, only experts that are in RAM are streamed, and the plan holds them.
  StreamPlan(std::span<const int32_t> ids, int top_k, int experts, const Streaming& streaming, int experts_per_load,
             ExpertCache* cache)
      : load_of(experts, -1), head_start(std::min<int>(2 * experts_per_load, ids.size() / top_k / kTokensPerCopy)) {
    std::vector<int> counts(experts);
    for (const int32_t id : ids) {
      if (id >= 0) ++counts[id];
    }
    std::vector<int> busiest(experts);
    std::iota(busiest.begin(), busiest.end(), 0);
    std::stable_sort(busiest.begin(), busiest.end(), [&](int a, int b) { return counts[a] > counts[b]; });
    const int total = std::accumulate(counts.begin(), counts.end(), 0);
    for (const int slot : busiest) {
      const int copies_to_wait_for = int(slots.size()) + 1 - head_start;
      const int routes_on_cpu = total - routes;
      if (!counts[slot] || copies_to_wait_for * streaming.break_even_routes >= routes_on_cpu) break;
      if (cache && !cache->hold(slot)) continue;
      routes += counts[slot];
      slots.push_back(slot);
    }

    // They are sorted by number, so that the first loads are much the same from one prompt to the next. Those that stay
    // come last, when the experts that they evict have run.
    std::ranges::sort(slots);
    std::ranges::stable_partition(
        slots, [&](int slot) { return std::ranges::count(streaming.keeps, slot, &Keep::expert) == 0; });
    loads.resize((slots.size() + experts_per_load - 1) / experts_per_load);
    for (size_t index = 0; index < slots.size(); ++index) {
      const int load = index / experts_per_load;
      load_of[slots[index]] = load;
      loads[load].slots.push_back(slots[index]);
    }
    for (size_t route = 0; route < ids.size(); ++route) {
      if (ids[route] < 0 || load_of[ids[route]] < 0) continue;
      std::vector<int32_t>& rows = loads[load_of[ids[route]]].rows;
      const int32_t row = route / top_k;
      if (rows.empty() || rows.back() != row) rows.push_back(row);
    }
  }
};

}  // namespace moe::gpu
