// Packed experts in RAM, as every back end is handed them. moe_plugin/storage lays them out and owns their memory.
#pragma once

#include <span>

#include "common/activation.h"
#include "common/batch.h"
#include "common/expert_cache.h"

namespace moe {

enum Role { kGate, kUp, kDown };

// A whole number of steps in every codec. Rows are divided in these, since they become the next projection's columns.
inline constexpr int kStepColumns = 32;

// A slice's rows of one projection: their tiles, their fp32 bias if there is one, and the projection's fp32 multiplier.
// Offsets count from the start of an expert's bytes in that slice.
struct PackedRows {
  int first_row, rows;
  bool has_bias;
  size_t tile_bytes, tiles_offset, bias_offset, multiplier_offset;
};

// One NUMA node's range of the tiles of every projection, with a run of `expert_bytes` for each slot.
struct PackedSlice {
  uint8_t* bank;
  size_t expert_bytes;
  PackedRows parts[3];  // by Role
  size_t bank_bytes = 0;
  uint8_t* const* starts = nullptr;  // by slot, where a cache moves the experts about

  uint8_t* at(int slot, size_t offset) const { return (starts ? starts[slot] : bank + slot * expert_bytes) + offset; }

  // Rows are numbered as in the whole projection.
  uint8_t* tiles(int slot, Role role, int row) const {
    const PackedRows& part = parts[role];
    return at(slot, part.tiles_offset) + (row - part.first_row) / kTileRows * part.tile_bytes;
  }
  float* bias(int slot, Role role, int row) const {
    const PackedRows& part = parts[role];
    return part.has_bias ? reinterpret_cast<float*>(at(slot, part.bias_offset)) + (row - part.first_row) : nullptr;
  }
  float& multiplier(int slot, Role role) const {
    return *reinterpret_cast<float*>(at(slot, parts[role].multiplier_offset));
  }
};

struct PackedExperts {
  const PackedSlice* first_slice;
  int slice_count, slots;
  Layout layouts[3];  // by Role; the gate of ungated experts has no rows
  // Null unless they come from a store. Then every expert has the slot of its own number, whether it is in RAM or not.
  ExpertCache* cache = nullptr;

  std::span<const PackedSlice> slices() const { return {first_slice, size_t(slice_count)}; }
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
