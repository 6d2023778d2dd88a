#include "cuda/runtime/workspace.h"

#include <algorithm>

#include "cuda/runtime/hand_off/probe.h"

namespace moe::gpu {

Workspace::Workspace(const WorkspaceSpec& spec) : spec(spec) {
  // The probe comes before any allocation, since after a wait that never ends nothing could be freed.
  std::optional<HandOffMethod> method;
  if (spec.hand_off_tokens) {
    method = working_hand_off_method(spec.may_use_memory_operations, spec.may_use_host_functions,
                                     HostWorker::Seconds(spec.probe_seconds));
  }
  copies = new_stream();
  allocate_for_passes();
  if (method) allocate_for_cpu_share(*method);
  if (method && spec.piece_bytes) allocate_for_swaps();

  // This comes last, so that a workspace that could not be made has not enlarged the scratch of the others.
  scratch = spec.shares_scratch_with ? spec.shares_scratch_with->scratch : std::make_shared<DeviceScratch>();
  scratch->reserve(spec.scratch_bytes);
}

void Workspace::allocate_for_passes() {
  sorted_routes = device_array<int32_t>(spec.most_routes);
  sorted_totals = device_array<int32_t>(2);
  counters = device_array<int32_t>(spec.experts);
  groups = device_array<Group>(spec.most_routes / kGroupRoutes + spec.experts);
}

void Workspace::allocate_for_cpu_share(HandOffMethod method) {
  totals = device_array<float>(size_t(spec.hand_off_tokens) * spec.width);
  sent_blocks = device_array<unsigned long long>(1);
  check(cudaMemsetAsync(sent_blocks.get(), 0, sizeof(unsigned long long), copies.get()), "clearing a counter");
  check(cudaStreamSynchronize(copies.get()), "clearing a counter");
  streamed_tables = device_array<int32_t>(2 * spec.experts + spec.hand_off_routes);
  for (StreamBuffer& buffer : stream_buffers)
    buffer = {device_array<uint8_t>(spec.load_bytes), new_event(), new_event()};
  hand_off.emplace(spec.width, spec.hand_off_tokens, spec.hand_off_routes, HostWorker::Seconds(spec.patience_seconds),
                   method);
  ring.emplace(spec.ring_bytes);
}

void Workspace::allocate_for_swaps() {
  upload_ring.emplace(2 * spec.piece_bytes);  // so a part is half a piece, since one core is slower than the link
  uploads = new_stream();
  pacer.emplace(hand_off->doorbell);
}

int Workspace::hand_off_tokens(int top_k) const { return std::min(spec.hand_off_tokens, spec.hand_off_routes / top_k); }

}  // namespace moe::gpu
