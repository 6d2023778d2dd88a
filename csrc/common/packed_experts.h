// Packed experts in RAM, as every back end is handed them. moe_plugin/storage lays them out and owns their memory.
#pragma once

#include <span>

#include "common/activation.h"
#include "common/batch.h"
#include "common/expert_cache.h"
#include "common/packed_matrix.h"

namespace moe {

// The matrices of an expert.
enum Role { kGate, kUp, kDown };

// One NUMA node's rows of each of the experts' matrices, with a run of `expert_bytes` for each slot.
struct PackedSlice {
  uint8_t* bank;
  size_t expert_bytes;
  PackedRows parts[3];  // by Role
  size_t bank_bytes = 0;
  uint8_t* const* starts = nullptr;  // the address of each slot, if a cache moves the experts about

  MatrixSlice matrix(Role role) const { return {bank, expert_bytes, starts, parts[role]}; }

  uint8_t* at(int slot, size_t offset) const { return matrix(kUp).at(slot, offset); }
  uint8_t* tiles(int slot, Role role, int row) const { return matrix(role).tiles(slot, row); }
  float* bias(int slot, Role role, int row) const { return matrix(role).bias(slot, row); }
  float& multiplier(int slot, Role role) const { return matrix(role).multiplier(slot); }
};

// Some of a layer's experts. Each is two or three packed matrices, which lie one after another in its slot.
struct PackedExperts {
  const PackedSlice* first_slice;
  int slice_count, slots;
  Layout layouts[3];  // by Role; the gate of ungated experts has no rows
  // Null unless they come from a store. Then every expert has the slot of its own number, whether it is in RAM or not.
  ExpertCache* cache = nullptr;

  std::span<const PackedSlice> slices() const { return {first_slice, size_t(slice_count)}; }
  PackedMatrix matrix(Role role) const {
    PackedMatrix whole{layouts[role], {}};
    for (const PackedSlice& slice : slices()) whole.slices.push_back(slice.matrix(role));
    return whole;
  }
  size_t expert_bytes() const {
    size_t total = 0;
    for (const PackedSlice& slice : slices()) total += slice.expert_bytes;
    return total;
  }
};

// What a layer does with its experts, whichever back end runs it.
struct Computation {
  Activation activation;
  bool precise, weight_on_input;
  bool poison;  // fill scratch and output with NaN before use, so that reading or leaving any of it shows
};

// The CPU's share of a layer, as a GPU's runtime calls it. The ids of a batch are slots.
struct HostLayer {
  int64_t handle;
  const char* (*forward)(int64_t handle, const Batch*);  // returns null, or an error message
  PackedExperts experts;
};

}  // namespace moe
