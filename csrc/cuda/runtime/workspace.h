// The buffers, streams and host thread that the layers of one shape share.
#pragma once

#include <unistd.h>

#include <optional>
#include <set>

#include "cuda/runtime/hand_off/hand_off.h"
#include "cuda/runtime/memory/device_scratch.h"
#include "cuda/runtime/streaming/look_ahead.h"
#include "cuda/runtime/streaming/ring.h"

namespace moe::gpu {

struct Workspace;

// A workspace's sizes and settings. moe_plugin/backends/cuda/workspace.py chooses them, so the planner knows them too.
struct WorkspaceSpec {
  int32_t device;
  int32_t experts, width, intermediate;
  int32_t max_top_k;
  int32_t most_routes;                   // in one pass
  int64_t scratch_bytes;                 // that a pass may use; they must hold one token with `max_top_k` routes
  const Workspace* shares_scratch_with;  // another workspace of the device, or null; only the constructor reads it
  // The rest matters only if the CPU has a share. Otherwise `hand_off_tokens` is zero.
  int32_t hand_off_tokens, hand_off_routes;  // the most that one hand-off carries
  int64_t load_bytes;                        // of each of the two buffers for streamed experts
  int64_t piece_bytes;                       // of an expert on its way to a slot; zero if none ever moves
  int64_t ring_bytes;
  double patience_seconds, probe_seconds;
  bool may_use_memory_operations, may_use_host_functions;  // the hand-off methods to try
};

// Every buffer that a call needs. Its own buffers never grow or move, since graphs hold their addresses.
struct Workspace {
  // A buffer that streamed experts pass through.
  struct StreamBuffer {
    DeviceArray<uint8_t> bank;
    Event filled, emptied;
  };

  explicit Workspace(const WorkspaceSpec& spec);

  // Returns the most tokens that one hand-off carries, if each has that many routes.
  int hand_off_tokens(int top_k) const;

  const WorkspaceSpec spec;
  const pid_t process = getpid();

  // These come first, so that they end last: freeing device memory waits for the streams, and those may need these.
  std::optional<HandOff> hand_off;
  std::optional<Ring> ring;  // made in any case, since by the time that it is needed nothing more may be pinned
  std::optional<Ring> upload_ring;
  std::optional<Pacer> pacer;  // of uploads
  Stream copies;               // for a prompt's streamed experts, which must not wait for an idle CPU
  Stream uploads;              // for swapped experts, which do wait for that

  std::shared_ptr<DeviceScratch> scratch;            // each call divides it for itself; see memory/scratch.h
  std::set<DeviceScratch::Buffer> captured_scratch;  // the buffers whose addresses are in graphs of its layers
  DeviceArray<int32_t> sorted_routes, sorted_totals, counters;
  DeviceArray<Group> groups;

  DeviceArray<float> totals;  // of the GPU's share, until the CPU's arrives
  DeviceArray<unsigned long long> sent_blocks;
  DeviceArray<int32_t> streamed_tables;  // the two maps of a plan, and then its loads' rows
  StreamBuffer stream_buffers[2];
  LookAhead look_ahead;

 private:
  void allocate_for_passes();
  void allocate_for_cpu_share(HandOffMethod method);
  void allocate_for_swaps();
};

}  // namespace moe::gpu
