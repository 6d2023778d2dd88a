// The hand-off: how the CPU gets its share of a GPU's layer, and how the result comes back.
#pragma once

#include "cuda/runtime/hand_off/doorbell.h"

namespace moe::gpu {

// The pinned buffers, flags and host thread that pass a batch to the CPU and back. Its addresses never change, so
// captured graphs stay valid.
class HandOff {
 public:
  HandOff(int width, size_t max_tokens, size_t max_routes, HostWorker::Seconds patience, HandOffMethod method)
      : bell_memory_(sizeof(Bell)),
        x_(max_tokens * width * sizeof(float)),
        weights_(max_routes * sizeof(float)),
        ids_(max_routes * sizeof(int32_t)),
        outbox_(max_tokens * width * sizeof(float)),
        bell_(*new (bell_memory_.on_host<void>()) Bell),
        on_host{.request = &bell_.request,
                .done = reinterpret_cast<uint32_t*>(&bell_.done),
                .x = x_.on_host<uint32_t>(),
                .weights = weights_.on_host<float>(),
                .out = outbox_.for_cpu(),
                .ids = ids_.on_host<int32_t>()},
        on_device{.request = bell_memory_.on_device(on_host.request),
                  .done = bell_memory_.on_device(on_host.done),
                  .x = x_.on_device(on_host.x),
                  .weights = weights_.on_device(on_host.weights),
                  .out = outbox_.for_gpu(),
                  .ids = ids_.on_device(on_host.ids)},
        worker(bell_, on_host, outbox_, width, patience),
        doorbell(worker, bell_memory_, method) {}

 private:
  MappedMemory bell_memory_, x_, weights_, ids_;
  Outbox outbox_;
  Bell& bell_;

 public:
  const Exchange on_host, on_device;  // the same buffers, by the addresses that each side uses
  HostWorker worker;
  const Doorbell doorbell;
};

}  // namespace moe::gpu
