// Prefetching of the experts that the next layer will probably stream.
#pragma once

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "cuda/runtime/streaming/stream_plan.h"

namespace moe::gpu {

class Layer;

// Guesses what a prompt will stream next, from the last one, and knows what was fetched ahead on that guess. A wrong
// guess costs only a copy that the link had time for. The caller holds the scratch's mutex.
class LookAhead {
 public:
  using Slots = std::vector<int>;  // of the CPU's bank, by place in a buffer; -1 for a place that has none

  // The first loads of a plan, each with its experts in their places. Those that were fetched ahead keep theirs.
  struct Start {
    Slots places[2], fetched[2];
  };

  // Records a layer's plan, and returns where the experts of its first two loads go in the buffers.
  Start begin(const Layer* layer, const StreamPlan& plan) {
    if (previous_ && previous_ != layer) history_[previous_].next = layer;
    previous_ = layer;
    Start start;
    const bool was_fetched_for_layer = fetched_for_ == layer;
    fetched_for_ = nullptr;
    for (size_t index = 0; index < 2; ++index) {
      Slots& wanted = history_[layer].first_loads[index];
      wanted = index < plan.loads.size() ? plan.loads[index].slots : Slots{};
      if (was_fetched_for_layer) start.fetched[index] = fetched_[index];
      start.places[index] = arrange(wanted, start.fetched[index]);
    }
    return start;
  }

  // Returns the layer that followed this one last time, or null if none has.
  const Layer* next(const Layer* layer) { return history_[layer].next; }
  // Returns the experts that the layer first loaded into that buffer last time.
  const Slots& first_load(const Layer* layer, int buffer) { return history_[layer].first_loads[buffer]; }
  void note_fetched(const Layer* layer, int buffer, Slots slots) {
    fetched_for_ = layer;
    fetched_[buffer] = std::move(slots);
  }

  // Forgets the previous layer, so that a model's first layer is not taken to follow its last.
  void begin_step() { previous_ = nullptr; }
  void forget_buffers() { fetched_for_ = nullptr; }
  void forget(const Layer* layer) {
    history_.erase(layer);
    for (auto& [_, history] : history_) {
      if (history.next == layer) history.next = nullptr;
    }
    previous_ = nullptr;
    fetched_for_ = nullptr;
  }

 private:
  struct History {
    const Layer* next = nullptr;
    Slots first_loads[2];
  };

  // Returns a place for each wanted expert. Those that were fetched stay where they are.
  static Slots arrange(const Slots& wanted, const Slots& fetched) {
    Slots places(std::max(wanted.size(), fetched.size()), -1);
    for (size_t place = 0; place < fetched.size(); ++place) {
      if (std::ranges::count(wanted, fetched[place])) places[place] = fetched[place];
    }
    for (const int slot : wanted) {
      if (std::ranges::count(places, slot) == 0) *std::ranges::find(places, -1) = slot;
    }
    return places;
  }

  std::map<const Layer*, History> history_;
  const Layer* previous_ = nullptr;
  const Layer* fetched_for_ = nullptr;
  Slots fetched_[2];
};

}  // namespace moe::gpu
