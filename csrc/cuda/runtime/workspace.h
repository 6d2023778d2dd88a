#pragma once

#include <unistd.h>

#include <mutex>
#include <optional>

#include "cuda/runtime/hand_off/hand_off.h"
#include "cuda/runtime/streaming/look_ahead.h"
#include "cuda/runtime/streaming/ring.h"

namespace moe::gpu {

struct WorkspaceSpec {
  int32_t device;
  int32_t experts, width, intermediate;
  int32_t pass_routes;  // what the scratch holds as floats, in whole rows
  // The rest is zero if the CPU has no share.
  int32_t hand_off_tokens;
  int64_t load_bytes;   // of each of the two buffers for streamed experts
  int64_t piece_bytes;  // of an expert on its way to a slot; zero if none ever moves
  int64_t ring_bytes;
  double patience_seconds, probe_seconds;
  Way way;
};

// Every buffer that a call needs. Layers of one shape share it, and it never grows, since graphs hold its addresses.
struct Workspace {
  // A buffer that experts pass through.
  struct StreamBuffer {
    DeviceArray<uint8_t> bank;
    Event filled, emptied;
  };

  explicit Workspace(const WorkspaceSpec& spec);

  int hand_off_tokens(int top_k) const;

  const WorkspaceSpec spec;
  const pid_t process = getpid();
  // First, so that they end last: freeing device memory waits for the streams, and those may need these.
  std::optional<HandOff> hand_off;
  std::optional<Ring> ring;  // made in any case, since by the time that it is needed nothing more may be pinned
  std::optional<Ring> upload_ring;
  std::optional<Pacer> pacer;  // of uploads
  Stream copies, uploads;      // the second waits for the CPU to rest, which a prompt's copies must not
  const size_t scratch_bytes;  // which each call divides for itself; see scratch.h
  const int most_routes;       // of a pass
  DeviceArray<uint8_t> scratch;
  DeviceArray<int32_t> sorted_routes, sorted_totals, counters;
  DeviceArray<Group> groups;

  DeviceArray<float> totals;  // of the GPU's share, until the CPU's arrives
  DeviceArray<unsigned long long> sent_blocks;
  DeviceArray<int32_t> streamed_tables;  // the two maps of a plan, and then its loads' rows
  StreamBuffer stream_buffers[2];        // for streaming
  LookAhead look_ahead;

  std::mutex mutex;  // held while a call is enqueued
  Event last_call;
};

}  // namespace moe::gpu
