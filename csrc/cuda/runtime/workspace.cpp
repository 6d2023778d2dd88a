#include "cuda/runtime/workspace.h"

#include <algorithm>

#include "cuda/runtime/hand_off/probe.h"

namespace moe::gpu {
namespace {

// With fewer routes a token, tokens limit a pass; with more, routes limit a hand-off.
constexpr int kPassTopK = 8, kHandOffTopK = 32;
constexpr int kMostGain = 8;  // in routes a pass, from smaller encodings and ranges of columns

// Floats are the largest encoding.
size_t row_bytes(int columns) { return round_up(columns, kStepColumns) * sizeof(float); }
static_assert(2 * sizeof(ByteStep) <= kFloatStepBytes && 2 * sizeof(PairStep) <= kFloatStepBytes);

size_t scratch_bytes_of(const WorkspaceSpec& spec) {
  return spec.pass_routes / kPassTopK * row_bytes(spec.width) +
         spec.pass_routes * (row_bytes(spec.intermediate) + row_bytes(std::max(spec.width, spec.intermediate)));
}

int hand_off_routes(const WorkspaceSpec& spec) { return std::max(spec.hand_off_tokens * kHandOffTopK, kMaxTopK); }

// Before anything is allocated, since after a wait that never ends nothing could be freed.
WorkspaceSpec with_working_way(WorkspaceSpec spec) {
  if (spec.hand_off_tokens) spec.way = working_way(spec.way, HostWorker::Seconds(spec.probe_seconds));
  return spec;
}

}  // namespace

Workspace::Workspace(const WorkspaceSpec& wanted)
    : spec(with_working_way(wanted)),
      copies(new_stream()),
      scratch_bytes(scratch_bytes_of(spec)),
      most_routes(kMostGain * spec.pass_routes),
      scratch(device_array<uint8_t>(scratch_bytes)),
      sorted_routes(device_array<int32_t>(most_routes)),
      sorted_totals(device_array<int32_t>(2)),
      counters(device_array<int32_t>(spec.experts)),
      groups(device_array<Group>(most_routes / kGroupRoutes + spec.experts)),
      last_call(new_event()) {
  if (spec.hand_off_tokens == 0) return;
  totals = device_array<float>(size_t(spec.hand_off_tokens) * spec.width);
  sent_blocks = device_array<unsigned long long>(1);
  check(cudaMemsetAsync(sent_blocks.get(), 0, sizeof(unsigned long long), copies.get()), "clearing a counter");
  check(cudaStreamSynchronize(copies.get()), "clearing a counter");
  streamed_tables = device_array<int32_t>(2 * spec.experts + hand_off_routes(spec));
  for (StreamBuffer& buffer : stream_buffers)
    buffer = {device_array<uint8_t>(spec.load_bytes), new_event(), new_event()};
  hand_off.emplace(spec.width, spec.hand_off_tokens, hand_off_routes(spec), HostWorker::Seconds(spec.patience_seconds),
                   spec.way);
  ring.emplace(spec.ring_bytes);
  if (spec.piece_bytes == 0) return;
  upload_ring.emplace(2 * spec.piece_bytes);  // so a part is half a piece, since one core is slower than the link
  uploads = new_stream();
  pacer.emplace(hand_off->doorbell);
}

int Workspace::hand_off_tokens(int top_k) const {
  return std::min(spec.hand_off_tokens, hand_off_routes(spec) / top_k);
}

}  // namespace moe::gpu
