// How kernels read the caller's inputs, expert ids and weights.
#pragma once

#include "cuda/kernels/arguments.h"
#include "cuda/kernels/product/lanes.h"

namespace moe::gpu {

inline constexpr int kInactive = -1;

MOE_DEVICE float float_at(const Matrix& matrix, int64_t row, int column) {
  const uint8_t* at = matrix.at(row, column);
  if (matrix.type == Dtype::kF32) return load<float>(at);
  const uint16_t bits = load<uint16_t>(at);
  return matrix.type == Dtype::kF16 ? __half2float(__ushort_as_half(bits)) : same_bits<float>(uint32_t{bits} << 16);
}

// Returns the row of the caller's tensors that a token of the pass is.
MOE_DEVICE int row_of(const Routes& routes, int token) {
  return routes.listed_rows ? routes.listed_rows[routes.first_row + token] : routes.first_row + token;
}

MOE_DEVICE bool is_padding(const RouteFilter& filter, int row) {
  const int in_batch = filter.rows_before + row;
  return (filter.is_padding && filter.is_padding[in_batch]) || (filter.real_rows && in_batch >= *filter.real_rows);
}

// Returns a route's expert after the filter, or kInactive. This is the only place that looks at an expert id.
MOE_DEVICE int id_at(const Routes& routes, int row, int column, int experts) {
  const RouteFilter& filter = routes.filter;
  const uint8_t* at = routes.ids.at(row, column);
  int64_t id = routes.ids.type == Dtype::kI64 ? load<int64_t>(at) : load<int32_t>(at);
  if (is_padding(filter, row)) return kInactive;
  if (filter.expert_map) id = id >= 0 && id < filter.mapped_experts ? filter.expert_map[id] : kInactive;
  return id >= 0 && id < experts ? id : kInactive;
}

// Returns a route's slot in the map's bank, or kInactive if its expert is not there.
MOE_DEVICE int slot_in(const SlotMap& map, const Routes& routes, int row, int column) {
  const int id = map.count ? id_at(routes, row, column, map.experts) : kInactive;
  if (id == kInactive) return kInactive;
  const int slot = map.slots[id] - map.first;
  return slot >= 0 && slot < map.count ? slot : kInactive;
}

MOE_DEVICE int slot_of(const Routes& routes, int route) {
  return slot_in(routes.map, routes, row_of(routes, route / routes.top_k), route % routes.top_k);
}

MOE_DEVICE float weight_of(const Routes& routes, int route) {
  return float_at(routes.weights, row_of(routes, route / routes.top_k), route % routes.top_k);
}

// Returns whether any of a row's routes goes to the map's bank. The whole block must call it.
MOE_DEVICE bool has_active_route(const SlotMap& map, const Routes& routes, int row) {
  bool found = false;
  for (int column = threadIdx.x; column < routes.top_k; column += blockDim.x) {
    found |= slot_in(map, routes, row, column) != kInactive;
  }
  return __syncthreads_or(found);
}

}  // namespace moe::gpu
