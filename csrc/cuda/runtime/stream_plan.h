#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "common/expert_cache.h"

namespace moe::gpu {

// Which of the CPU's experts go through the GPU for one batch, in loads that each fill a buffer.
struct StreamPlan {
  std::vector<int> slots;                  // in the CPU's bank, in the order of their copies
  std::vector<int> place_of;               // by slot: its place in that order, or -1
  std::vector<std::vector<int32_t>> rows;  // by load: the tokens that use it
  int routes = 0;

  // Copying an expert takes as long as the CPU takes for `break_even_routes`, and both go on at once. So the busiest
  // experts are streamed, for as long as that shortens the longer of the two. Their routes become -1 in `ids`.
  // With a cache, only those that are in RAM are streamed, and the plan holds them.
  StreamPlan(std::span<int32_t> ids, int top_k, int experts, double break_even_routes, int experts_per_load,
             ExpertCache* cache)
      : slots(experts), place_of(experts, -1) {
    std::vector<int> counts(experts);
    for (const int32_t id : ids) {
      if (id >= 0) ++counts[id];
    }
    std::iota(slots.begin(), slots.end(), 0);
    std::stable_sort(slots.begin(), slots.end(), [&](int a, int b) { return counts[a] > counts[b]; });
    int streamed = 0;
    int left = std::accumulate(counts.begin(), counts.end(), 0);
    for (const int slot : slots) {
      if (!counts[slot] || (streamed + 1) * break_even_routes >= left) break;
      if (cache && !cache->hold(slot)) continue;
      left -= counts[slot];
      place_of[slot] = streamed;
      slots[streamed++] = slot;
    }
    slots.resize(streamed);

    rows.resize((streamed + experts_per_load - 1) / experts_per_load);
    for (size_t route = 0; route < ids.size(); ++route) {
      if (ids[route] < 0 || place_of[ids[route]] < 0) continue;
      std::vector<int32_t>& own = rows[place_of[ids[route]] / experts_per_load];
      if (const int32_t row = route / top_k; own.empty() || own.back() != row) own.push_back(row);
      ids[route] = -1;
      ++routes;
    }
  }
};

}  // namespace moe::gpu
