// The kernels that are the same for every format.
#include "cuda/kernels/encode.h"
#include "cuda/kernels/hand_off_kernels.h"
#include "cuda/kernels/linear/arguments.h"
#include "cuda/kernels/outputs.h"
#include "cuda/kernels/remapping.h"
#include "cuda/kernels/routes.h"
#include "cuda/kernels/signals.h"

namespace moe::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kSortThreads = 1024;
static_assert(kThreads == ChoiceBySpan::kThreads);

// Encodes one span of a row of `x` as that token's inputs. The whole block must call it.
MOE_DEVICE void encode_span(const Matrix& x, int row, int width, int span, const Inputs& inputs, int token) {
  const int first = (span * kThreads + threadIdx.x) * kLanes;
  const F32 values = each_lane([&](int lane) { return first + lane < width ? float_at(x, row, first + lane) : 0.0f; });
  const int step = first / kStepColumns;
  encode_step(inputs, ChoiceBySpan{inputs.rule}, token, min(step, inputs.steps - 1), values, step < inputs.steps);
}

// For a whole block to call, with its number among those of its token.
MOE_DEVICE void encode_part(const Routes& routes, const SlotMap& map, const Matrix& x, int width, const Inputs& inputs,
                            int part) {
  const int token = blockIdx.x;
  const int row = row_of(routes, token);
  if (has_active_route(map, routes, row)) encode_span(x, row, width, part, inputs, token);
}

__global__ void encode_kernel(const Routes routes, const Matrix x, int width, const Inputs inputs) {
  encode_part(routes, routes.map, x, width, inputs, blockIdx.y);
}

// Rows beyond the last token get that token again.
__global__ void encode_linear_kernel(const __grid_constant__ LinearInputs all) {
  const int token = blockIdx.x;
  encode_span(all.x, min(token, all.tokens - 1), all.width, blockIdx.y / all.count, all.forms[blockIdx.y % all.count],
              token);
}

// One block. The order that its atomics give varies, but no route's result depends on its place.
__global__ void __launch_bounds__(kSortThreads)
    sort_kernel(const Routes routes, const Sorted sorted, int group_routes) {
  const int count = routes.tokens * routes.top_k;
  const int slots = routes.map.count;
  for (int slot = threadIdx.x; slot < slots; slot += kSortThreads) sorted.counters[slot] = 0;
  if (threadIdx.x < 2) sorted.totals[threadIdx.x] = 0;
  __syncthreads();
  for (int route = threadIdx.x; route < count; route += kSortThreads) {
    if (const int slot = slot_of(routes, route); slot != kInactive) atomicAdd(sorted.counters + slot, 1);
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < slots; slot += kSortThreads) {
    const int size = sorted.counters[slot];
    if (size == 0) continue;
    const int siblings = ceil_div(size, group_routes);
    const int first_sibling = atomicAdd(sorted.totals, siblings);
    const int first = sorted.counters[slot] = atomicAdd(sorted.totals + 1, size);
    // Siblings are about equal, so that they move through the weights together.
    const int sibling_routes = round_up(ceil_div(size, siblings), int{kGroupRoutes});
    for (int index = 0; index < siblings; ++index) {
      sorted.groups[first_sibling + index] = {slot, first + index * sibling_routes,
                                              min(size - index * sibling_routes, sibling_routes), first_sibling,
                                              siblings};
    }
  }
  __syncthreads();
  for (int route = threadIdx.x; route < count; route += kSortThreads) {
    if (const int slot = slot_of(routes, route); slot != kInactive)
      sorted.routes[atomicAdd(sorted.counters + slot, 1)] = route;
  }
}

constexpr int words_in_row(const Matrix& x, int width) { return ceil_div<int>(width * size_of(x.type), 4); }

// One fp32 input, or two of 16 bits.
MOE_DEVICE uint32_t word_at(const Matrix& x, int64_t row, int word, int width) {
  if (x.type == Dtype::kF32) return load<uint32_t>(x.at(row, word));
  const uint32_t high = 2 * word + 1 < width ? load<uint16_t>(x.at(row, 2 * word + 1)) : 0;
  return high << 16 | load<uint16_t>(x.at(row, 2 * word));
}

// For each of `blocks` whole blocks to call, after its writes. The tally's high half counts those with a route.
MOE_DEVICE void ring_if_last(const AlsoWithSending& also, uint32_t* done, unsigned blocks, bool has_route) {
  fence_for_host();
  __syncthreads();
  if (threadIdx.x != 0) return;
  fence_for_host();
  const unsigned long long increment = has_route ? 1ull << 32 | 1 : 1;
  const unsigned long long tally = atomicAdd(also.tally, increment) + increment;
  if (uint32_t(tally) != blocks) return;
  *also.tally = 0;
  signal_host(tally >> 32 ? also.ready : done, 1);
}

__global__ void send_kernel(const Routes routes, const Matrix x, int width, const Request request, const Exchange host,
                            const AlsoWithSending also, int parts) {
  if (int(blockIdx.y) >= parts) return encode_part(routes, also.resident, x, width, also.inputs, blockIdx.y - parts);
  const int64_t row = blockIdx.x;
  if (blockIdx.y == 0) {
    if (row == 0 && threadIdx.x == 0) *host.request = request;
    for (int column = threadIdx.x; column < routes.top_k; column += blockDim.x) {
      host.ids[row * routes.top_k + column] = slot_in(routes.map, routes, row, column);
      host.weights[row * routes.top_k + column] = float_at(routes.weights, row, column);
    }
  }
  const int word = blockIdx.y * kThreads + threadIdx.x;
  const bool has_route = has_active_route(routes.map, routes, row);
  if (has_route && word < words_in_row(x, width)) host.x[row * width + word] = word_at(x, row, word, width);
  if (also.ready) ring_if_last(also, host.done, routes.tokens * parts, has_route);
}

// For one whole block to call.
MOE_DEVICE void count_routes(const Routes& routes, const RouteCounts& route_counts) {
  const int experts = route_counts.resident.experts;
  const int count = routes.tokens * routes.top_k;
  RouteCounts::Count resident = 0;
  RouteCounts::Count inactive = 0;
  RouteCounts::Count reached = 0;
  int id = kInactive;
  for (int route = threadIdx.x; route < count; route += kThreads) {
    id = id_at(routes, row_of(routes, route / routes.top_k), route % routes.top_k, experts);
    if (id == kInactive) {
      ++inactive;
    } else {
      reached = atomicAdd(route_counts.counts + id, RouteCounts::Count{1}) + 1;
      resident += route_counts.resident.slots[id] != kInactive;
    }
  }
  if (resident) atomicAdd(route_counts.counts + experts, resident);
  if (inactive) atomicAdd(route_counts.counts + experts + 1, inactive);
  __syncthreads();
  // With a thread for each route, the last to count an expert reports it. More routes change most counts anyway.
  const bool is_few = count <= kThreads;
  if (is_few && id != kInactive && __ldcv(route_counts.counts + id) == reached)
    __stwt(route_counts.on_host + id, reached);
  for (int index = (is_few ? experts : 0) + threadIdx.x; index < experts + RouteCounts::kTotals; index += kThreads)
    __stwt(route_counts.on_host + index, __ldcv(route_counts.counts + index));
}

// For a whole warp to call. A word has two values, and only one thread reads it.
MOE_DEVICE float bf16_share_at(const float* words, int64_t index) {
  const bool is_odd = index % 2;
  const int word = is_odd ? 0 : same_bits<int>(__ldcv(words + index / 2));
  const int other = __shfl_xor_sync(kWholeWarp, word, 1);
  return same_bits<float>(is_odd ? other & 0xffff0000u : uint32_t(word) << 16);
}

__global__ void sum_kernel(const Sum sum, bool is_share_bf16) {
  const Routes& routes = sum.routes;
  // A block beyond the last column counts, so that no sum waits for that.
  if (int(blockIdx.y) * kThreads >= sum.columns) {
    if (blockIdx.x == 0) count_routes(routes, sum.route_counts);
    return;
  }
  const int token = blockIdx.x;
  const int row = row_of(routes, token);
  const int column = blockIdx.y * kThreads + threadIdx.x;
  bool* is_active = static_cast<bool*>(shared_memory());
  for (int slot = threadIdx.x; slot < routes.top_k; slot += kThreads) {
    is_active[slot] = slot_in(routes.map, routes, row, slot) != kInactive;
  }
  const bool has_host_share = has_active_route(sum.host_map, routes, row);  // which is also a barrier
  if (column >= sum.columns) return;

  const int64_t index = int64_t{row} * sum.width + sum.first_column + column;
  const int64_t padded_width = round_up(sum.columns, int{kStepColumns});
  // First, so that it crosses the bus while the rest is added. Never from a cache, since the CPU has written there.
  const float share = !has_host_share ? 0
                      : is_share_bf16 ? bf16_share_at(sum.host.out, index)
                                      : __ldcv(sum.host.out + index);
  float total = sum.earlier ? sum.earlier[index] : 0;
  for (int slot = 0; slot < routes.top_k; ++slot) {
    if (is_active[slot]) total += sum.route_rows[(token * routes.top_k + slot) * padded_width + column];
  }
  store_as(sum.out_type, sum.out, index, has_host_share ? total + share : total);
}

__global__ void clear_kernel(const uint32_t* awaited, uint32_t* flag) {
  if (threadIdx.x != 0) return;
  await_host(awaited);
  signal_host(flag, 0);
}

// One launch, so that any bytes and the maps change together or not at all.
__global__ void remap_kernel(const Remapping remapping, const uint4* from, uint4* to, size_t count) {
  const size_t index = size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) to[index] = from[index];
  if (index >= size_t(remapping.count)) return;
  const Remapping::Change change = remapping.changes[index];
  change.device_slots[change.expert] = change.slot;
  change.host_slots[change.expert] = change.slot == kNoSlot ? change.expert : kInactive;
}
static_assert(Remapping::kMostChanges <= kThreads);

cudaError_t remap_and_copy(const Remapping& remapping, const uint8_t* from, uint8_t* to, size_t bytes,
                           cudaStream_t stream) {
  const size_t count = bytes / sizeof(uint4);
  return launch(remap_kernel, dim3(count ? ceil_div<size_t>(count, kThreads) : 1), kThreads, 0, stream, remapping,
                reinterpret_cast<const uint4*>(from), reinterpret_cast<uint4*>(to), count);
}

cudaError_t launch_sum(const Sum& sum, bool is_share_bf16, cudaStream_t stream) {
  const dim3 blocks(sum.routes.tokens, ceil_div(sum.columns, kThreads) + (sum.route_counts.counts ? 1 : 0));
  return launch(sum_kernel, blocks, kThreads, sum.routes.top_k * sizeof(bool), stream, sum, is_share_bf16);
}

}  // namespace

cudaError_t remap(const Remapping& remapping, cudaStream_t stream) {
  return remap_and_copy(remapping, nullptr, nullptr, 0, stream);
}

cudaError_t admit(const Admission& swap, cudaStream_t stream) {
  const Remapping both{{{swap.device_slots, swap.host_slots, swap.admitted, swap.slot},
                        {swap.device_slots, swap.host_slots, swap.evicted, kNoSlot}},
                       2};
  return remap_and_copy(both, swap.from, swap.bank + swap.slot * swap.expert_bytes, swap.expert_bytes, stream);
}

cudaError_t encode_tokens(const Routes& routes, const Matrix& x, int width, const Inputs& inputs, cudaStream_t stream) {
  const dim3 blocks(routes.tokens, ceil_div(width, kThreads * kLanes));
  return launch(encode_kernel, blocks, kThreads, ChoiceBySpan::kSharedBytes, stream, routes, x, width, inputs);
}

cudaError_t encode_linear(const LinearInputs& all, cudaStream_t stream) {
  const dim3 blocks(encoded_rows(all.tokens), ceil_div(all.width, kThreads * kLanes) * all.count);
  return launch(encode_linear_kernel, blocks, kThreads, ChoiceBySpan::kSharedBytes, stream, all);
}

cudaError_t sort_routes(const Routes& routes, const Sorted& sorted, int group_routes, cudaStream_t stream) {
  return launch(sort_kernel, dim3(1), kSortThreads, 0, stream, routes, sorted, group_routes);
}

// With a width of 0, it sends only the routes.
cudaError_t send_to_host(const Routes& routes, const Matrix& x, int width, const Request& request, const Exchange& host,
                         cudaStream_t stream) {
  if (width) return send_to_host(routes, x, width, request, host, {}, stream);
  return launch(send_kernel, dim3(routes.tokens), kWarp, 0, stream, routes, x, 0, request, host, AlsoWithSending{}, 1);
}

cudaError_t send_to_host(const Routes& routes, const Matrix& x, int width, const Request& request, const Exchange& host,
                         const AlsoWithSending& also, cudaStream_t stream) {
  const int parts = ceil_div(words_in_row(x, width), kThreads);
  const dim3 blocks(routes.tokens, parts + (also.resident.count ? ceil_div(width, kThreads * kLanes) : 0));
  return launch(send_kernel, blocks, kThreads, ChoiceBySpan::kSharedBytes, stream, routes, x, width, request, host,
                also, parts);
}

cudaError_t clear_once_set(const uint32_t* awaited, uint32_t* flag, cudaStream_t stream) {
  return launch(clear_kernel, dim3(1), kWarp, 0, stream, awaited, flag);
}

cudaError_t add_up(const Sum& sum, cudaStream_t stream) { return launch_sum(sum, false, stream); }

cudaError_t add_up_with_bf16_share(const Sum& sum, cudaStream_t stream) { return launch_sum(sum, true, stream); }

}  // namespace moe::gpu
