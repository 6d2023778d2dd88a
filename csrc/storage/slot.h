// The slots in RAM that stored experts are read into.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace moe::storage {

class LayerCache;

// One NUMA node's memory for some slots.
struct Bank {
  uint8_t* start;
  size_t slot_bytes;
};

// The memory and the state of one expert in RAM. All of it is guarded by the pager's mutex.
struct Slot {
  std::vector<uint8_t*> slices;
  std::vector<Slot*>* free_list;  // to which it returns

  LayerCache* layer = nullptr;  // null if it is free
  int expert = -1;
  int holds = 0;
  int pieces_left = 0;  // of its read
  uint64_t checksum = 0;
  int failed_reads = 0;           // of this expert, by its checksum
  uint64_t failed_checksum = 0;   // of the last of them
  bool do_failures_agree = true;  // as they do if the fault is in the file
  std::string error = {};

  bool is_loading() const { return pieces_left > 0; }
  bool is_idle() const { return layer && !holds && !is_loading(); }
};

// The slots of a layer, or those of the ring.
struct Slots {
  std::vector<Slot> all;
  std::vector<Slot*> free;

  Slots(std::span<const Bank> banks, int count) : all(count, Slot{{}, &free}) {
    for (int index = count - 1; index >= 0; --index) {
      for (const Bank& bank : banks) all[index].slices.push_back(bank.start + index * bank.slot_bytes);
      free.push_back(&all[index]);
    }
  }
  Slots(const Slots&) = delete;

  bool owns(const Slot& slot) const { return slot.free_list == &free; }
  // Returns a free slot, or null if there is none.
  Slot* take() {
    if (free.empty()) return nullptr;
    Slot* slot = free.back();
    free.pop_back();
    return slot;
  }
};

}  // namespace moe::storage
