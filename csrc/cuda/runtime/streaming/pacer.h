// Keeps uploads of experts from slowing the CPU's share.
#pragma once

#include "cuda/runtime/hand_off/doorbell.h"

namespace moe::gpu {

// Lets a stream's next copy start only while the CPU is idle, since the copy and the CPU's share read the same RAM.
//
// A wait on the stream itself could be evaluated while its earlier copies are still under way, and then all of them
// would pass at once. So the wait is on a stream of its own, behind an event that follows those copies.
class Pacer {
 public:
  explicit Pacer(const Doorbell& doorbell) : doorbell_(doorbell) {}

  // Makes the stream's later work wait until the CPU is idle. With host functions it does nothing, since CUDA may run
  // those one at a time, and the hand-off's own would queue behind the one that waits.
  void hold(cudaStream_t stream) const {
    if (doorbell_.uses_host_functions()) return;
    check(cudaEventRecord(reached_.get(), stream), "pacing copies");
    check(cudaStreamWaitEvent(gate_.get(), reached_.get(), 0), "pacing copies");
    doorbell_.await_idle_cpu(gate_.get());
    check(cudaEventRecord(opened_.get(), gate_.get()), "pacing copies");
    check(cudaStreamWaitEvent(stream, opened_.get(), 0), "pacing copies");
  }

 private:
  const Doorbell& doorbell_;
  const Stream gate_ = new_stream();
  const Event reached_ = new_event();
  const Event opened_ = new_event();
};

}  // namespace moe::gpu
