// Finds out whether this GPU evaluates a stream's wait before the kernels ahead of it have run. The hand-off and the
// pacing of uploads are right either way, and `scripts/check-gpu` reports which case it has tested them in.
#pragma once

#include <atomic>
#include <future>
#include <optional>
#include <thread>

#include "cuda/kernels/hand_off_kernels.h"
#include "cuda/runtime/graph.h"
#include "cuda/runtime/hand_off/memory_operations.h"
#include "cuda/runtime/memory/pinned_memory.h"

namespace moe::gpu {

// Returns whether a wait was evaluated early. A kernel is held up, and then clears the flag that the stream next waits
// for. So the stream gets past its wait only if the wait saw the flag as it was before the kernel ran.
inline bool wait_passes_early(bool in_graph) {
  using namespace std::chrono_literals;
  struct Flags {
    std::atomic<uint32_t> may_run{0};
    std::atomic<uint32_t> awaited{1};
    std::atomic<uint32_t> is_before_wait{1};
  };
  const MappedMemory memory(sizeof(Flags));
  Flags& flags = *new (memory.on_host<void>()) Flags;
  const auto on_device = [&](std::atomic<uint32_t>& flag) {
    return reinterpret_cast<uint32_t*>(memory.on_device(&flag));
  };
  const Stream stream = new_stream();
  const MemoryOperations operations;
  const auto enqueue = [&] {
    check(clear_once_set(on_device(flags.may_run), on_device(flags.awaited), stream.get()), "probing waits");
    operations.enqueue(stream.get(), {wait_until_set(reinterpret_cast<CUdeviceptr>(on_device(flags.awaited)))});
    check(clear_once_set(on_device(flags.may_run), on_device(flags.is_before_wait), stream.get()), "probing waits");
  };
  std::optional<Graph> graph;
  if (in_graph) graph.emplace(stream.get(), enqueue);

  // The flags are set and read on another thread, since a launch may block.
  auto has_passed = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(20ms);
    flags.may_run = 1;
    for (int naps = 0; flags.awaited && naps < 5000; ++naps) std::this_thread::sleep_for(1ms);
    std::this_thread::sleep_for(30ms);
    const bool is_past_wait = !flags.is_before_wait;
    flags.awaited = 1;
    return is_past_wait;
  });
  if (in_graph) {
    check(graph->launch(stream.get()), "probing waits");
  } else {
    enqueue();
  }
  check(cudaStreamSynchronize(stream.get()), "probing waits");
  return has_passed.get();
}

}  // namespace moe::gpu
