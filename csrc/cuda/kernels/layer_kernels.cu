// The kernels that are the same for every format.
#include "cuda/kernels/encode.h"
#include "cuda/kernels/routes.h"

namespace moe::gpu {
namespace {

constexpr int kThreads = 256, kSortThreads = 1024;

__global__ void encode_kernel(const Routes routes, const Matrix x, int width, const Inputs inputs) {
  const int token = blockIdx.x, row = row_of(routes, token), first = (blockIdx.y * kThreads + threadIdx.x) * kLanes;
  if (!has_active_route(routes.map, routes, row)) return;
  if (first / (kWarp * kLanes) * (kWarp * kLanes) >= width) return;
  const F32 values = each_lane([&](int lane) { return first + lane < width ? float_at(x, row, first + lane) : 0.0f; });
  const int step = first / kStepColumns;
  encode_step(inputs, token, min(step, inputs.steps - 1), values, step < inputs.steps);
}

// One block. The order that its atomics give varies, but no route's result depends on its place.
__global__ void __launch_bounds__(kSortThreads) sort_kernel(const Routes routes, const Sorted sorted) {
  const int count = routes.tokens * routes.top_k, slots = routes.map.count;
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
    Group* group = sorted.groups + atomicAdd(sorted.totals, ceil_div(size, int{kGroupRoutes}));
    const int first = sorted.counters[slot] = atomicAdd(sorted.totals + 1, size);
    for (int done = 0; done < size; done += kGroupRoutes)
      *group++ = {slot, first + done, min(size - done, int{kGroupRoutes})};
  }
  __syncthreads();
  for (int route = threadIdx.x; route < count; route += kSortThreads) {
    if (const int slot = slot_of(routes, route); slot != kInactive)
      sorted.routes[atomicAdd(sorted.counters + slot, 1)] = route;
  }
}

__global__ void send_kernel(const Routes routes, const Matrix x, int width, const Request request,
                            const Exchange host) {
  const int64_t row = blockIdx.x;
  if (blockIdx.y == 0) {
    if (row == 0 && threadIdx.x == 0) *host.request = request;
    for (int column = threadIdx.x; column < routes.top_k; column += kThreads) {
      host.ids[row * routes.top_k + column] = slot_in(routes.map, routes.ids, row, column);
      host.weights[row * routes.top_k + column] = float_at(routes.weights, row, column);
    }
  }
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (has_active_route(routes.map, routes, row) && column < width)
    host.x[row * width + column] = float_at(x, row, column);
}

MOE_DEVICE void store_as(Dtype type, uint8_t* out, int64_t index, float value) {
  const uint32_t bits = same_bits<uint32_t>(value);
  const uint16_t bf16 = value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
  if (type == Dtype::kF32) {
    reinterpret_cast<float*>(out)[index] = value;
  } else {
    reinterpret_cast<uint16_t*>(out)[index] = type == Dtype::kBF16 ? bf16 : __half_as_ushort(__float2half_rn(value));
  }
}

// For one whole block to call.
MOE_DEVICE void count_routes(const Routes& routes, const Tally& tally) {
  const int experts = tally.resident.experts;
  Tally::Count resident = 0, inactive = 0;
  for (int route = threadIdx.x; route < routes.tokens * routes.top_k; route += kThreads) {
    const int id = id_at(routes.ids, row_of(routes, route / routes.top_k), route % routes.top_k, experts);
    if (id == kInactive) {
      ++inactive;
    } else {
      atomicAdd(tally.counts + id, Tally::Count{1});
      resident += tally.resident.slots[id] != kInactive;
    }
  }
  if (resident) atomicAdd(tally.counts + experts, resident);
  if (inactive) atomicAdd(tally.counts + experts + 1, inactive);
  __syncthreads();
  for (int index = threadIdx.x; index < experts + Tally::kTotals; index += kThreads)
    __stwt(tally.on_host + index, __ldcv(tally.counts + index));
}

__global__ void sum_kernel(const Sum sum) {
  const Routes& routes = sum.routes;
  if (sum.tally.counts && blockIdx.x == 0 && blockIdx.y == 0) count_routes(routes, sum.tally);
  const int token = blockIdx.x, row = row_of(routes, token), column = blockIdx.y * kThreads + threadIdx.x;
  bool* is_active = static_cast<bool*>(shared_memory());
  for (int slot = threadIdx.x; slot < routes.top_k; slot += kThreads) {
    is_active[slot] = slot_in(routes.map, routes.ids, row, slot) != kInactive;
  }
  const bool has_host_share = has_active_route(sum.host_map, routes, row);  // which is also a barrier
  if (column >= sum.width) return;

  const int64_t index = int64_t{row} * sum.width + column, padded_width = round_up(sum.width, int{kStepColumns});
  float total = sum.earlier ? sum.earlier[index] : 0;
  for (int slot = 0; slot < routes.top_k; ++slot) {
    if (is_active[slot]) total += sum.route_rows[(token * routes.top_k + slot) * padded_width + column];
  }
  if (has_host_share) {
    // Never from a cache, since the CPU has written there. Both reads cross the bus at once.
    const float share = __ldcv(sum.host.out + index);
    total = __ldcv(sum.host.failed) ? same_bits<float>(~0u) : total + share;
  }
  store_as(sum.out_type, sum.out, index, total);
}

// One launch, so that the bytes and the maps change together or not at all.
__global__ void admit_kernel(const Admission swap) {
  const size_t index = size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < swap.expert_bytes / sizeof(uint4)) {
    reinterpret_cast<uint4*>(swap.bank + swap.slot * swap.expert_bytes)[index] =
        reinterpret_cast<const uint4*>(swap.from)[index];
  }
  if (index != 0) return;
  swap.device_slots[swap.admitted] = swap.slot;
  swap.host_slots[swap.evicted] = swap.evicted;
  swap.device_slots[swap.evicted] = swap.host_slots[swap.admitted] = kInactive;
}

}  // namespace

cudaError_t admit(const Admission& swap, cudaStream_t stream) {
  const dim3 blocks(ceil_div<size_t>(swap.expert_bytes / sizeof(uint4), kThreads));
  return launch(admit_kernel, blocks, kThreads, 0, stream, swap);
}

cudaError_t encode_tokens(const Routes& routes, const Matrix& x, int width, const Inputs& inputs, cudaStream_t stream) {
  const dim3 blocks(routes.tokens, ceil_div(width, kThreads * kLanes));
  return launch(encode_kernel, blocks, kThreads, 0, stream, routes, x, width, inputs);
}

cudaError_t sort_routes(const Routes& routes, const Sorted& sorted, cudaStream_t stream) {
  return launch(sort_kernel, dim3(1), kSortThreads, 0, stream, routes, sorted);
}

cudaError_t send_to_host(const Routes& routes, const Matrix& x, int width, const Request& request, const Exchange& host,
                         cudaStream_t stream) {
  const dim3 blocks(routes.tokens, ceil_div(width, kThreads));
  return launch(send_kernel, blocks, kThreads, 0, stream, routes, x, width, request, host);
}

cudaError_t add_up(const Sum& sum, cudaStream_t stream) {
  const dim3 blocks(sum.routes.tokens, ceil_div(sum.width, kThreads));
  return launch(sum_kernel, blocks, kThreads, sum.routes.top_k * sizeof(bool), stream, sum);
}

}  // namespace moe::gpu
