// Chooses how decoding prefetches weights.
#pragma once

#include <algorithm>

#include "cpu/kernel_tables.h"

namespace moe {

// Finds the way of reading ahead that decodes a layer fastest, by timing its own calls. That depends on the CPU, the
// format and the threads, and changes no result. The ways take turns, since a machine's speed drifts. The trial is
// repeated, since an engine's warm-up has the same routes in every call, and so finds its weights in a cache.
class ReadAheadTrial {
 public:
  static constexpr int kWays = 4;
  static constexpr int kRounds = 15;
  static constexpr int kCalls = kWays * kRounds;  // of a trial
  static constexpr int kPeriod = 1024;            // calls from the start of one trial to the next

  ReadAhead next() const { return call_ < kCalls ? ReadAhead(call_ % kWays) : best_; }

  // Records the cost of a call that read ahead as `next` said.
  void note(int64_t bytes, int64_t nanoseconds) {
    if (call_ < kCalls) costs_[call_ % kWays][call_ / kWays] = float(nanoseconds) / float(bytes);
    call_ = (call_ + 1) % kPeriod;
    if (call_ != kCalls) return;
    for (auto& costs : costs_) std::ranges::sort(costs);
    const auto median = [](const auto& costs) { return costs[kRounds / 2]; };
    best_ = ReadAhead(std::ranges::min_element(costs_, {}, median) - costs_);
  }

 private:
  float costs_[kWays][kRounds] = {};
  int call_ = 0;
  ReadAhead best_ = ReadAhead::kIntoL1;
};

}  // namespace moe
