// Sorts routes by expert.
#pragma once

#include <algorithm>
#include <vector>

#include "common/batch.h"
#include "cpu/product/strips.h"

namespace moe {

// The active routes of a batch, sorted by expert. This is the only place that looks at an expert id.
struct Routing {
  static constexpr int kInactive = -1;

  // Consecutive sorted routes to one expert.
  struct Group {
    int expert, first, count;
  };

  std::vector<int> place_of;   // by token * top_k + slot: the route's place in the sorted order, or kInactive
  std::vector<int> sorted;     // the inverse
  std::vector<int> expert_at;  // by place
  std::vector<int> tokens;     // those with an active route
  std::vector<Group> groups;
  int experts_used;

  void build(const Matrix& ids, int token_count, int top_k, int experts) {
    place_of.resize(size_t(token_count) * top_k);
    next_place_.assign(experts, 0);
    tokens.clear();
    groups.clear();
    for (int token = 0; token < token_count; ++token) {
      bool any_active = false;
      for (int slot = 0; slot < top_k; ++slot) {
        const uint8_t* at = ids.at(token, slot);
        const int64_t id = ids.type == Dtype::kI64 ? load<int64_t>(at) : load<int32_t>(at);
        const bool active = id >= 0 && id < experts;
        place_of[token * top_k + slot] = active ? int(id) : kInactive;
        if (active) ++next_place_[id];
        any_active |= active;
      }
      if (any_active) tokens.push_back(token);
    }
    int placed = 0;
    experts_used = 0;
    for (int expert = 0; expert < experts; ++expert) {
      int left = next_place_[expert];
      next_place_[expert] = placed;
      if (left > 0) ++experts_used;
      while (left > 0) {
        const int count = ceil_div(left, ceil_div(left, kMaxGroup));
        groups.push_back({expert, placed, count});
        placed += count;
        left -= count;
      }
    }
    sorted.resize(placed);
    expert_at.resize(placed);
    for (size_t route = 0; route < place_of.size(); ++route) {
      const int expert = place_of[route];
      if (expert == kInactive) continue;
      const int place = next_place_[expert]++;
      place_of[route] = place;
      sorted[place] = route;
      expert_at[place] = expert;
    }
  }

 private:
  std::vector<int> next_place_;  // by expert
};

}  // namespace moe
