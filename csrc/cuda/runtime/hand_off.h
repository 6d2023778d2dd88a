#pragma once

#include "cuda/runtime/doorbell.h"

namespace moe::gpu {

// All that passes a batch to the CPU and back. Its addresses never change, so captured graphs stay valid.
class HandOff {
 public:
  HandOff(int width, size_t max_tokens, size_t max_routes, HostWorker::Seconds patience)
      : bell_memory_(sizeof(Bell)),
        x_(max_tokens * width * sizeof(float)),
        out_(max_tokens * width * sizeof(float)),
        weights_(max_routes * sizeof(float)),
        ids_(max_routes * sizeof(int32_t)),
        bell_(*new (bell_memory_.on_host<void>()) Bell),
        on_host{.request = &bell_.request,
                .failed = reinterpret_cast<uint32_t*>(&bell_.failed),
                .x = x_.on_host<float>(),
                .weights = weights_.on_host<float>(),
                .out = out_.on_host<float>(),
                .ids = ids_.on_host<int32_t>()},
        on_device{.request = bell_memory_.on_device(on_host.request),
                  .failed = bell_memory_.on_device(on_host.failed),
                  .x = x_.on_device(on_host.x),
                  .weights = weights_.on_device(on_host.weights),
                  .out = out_.on_device(on_host.out),
                  .ids = ids_.on_device(on_host.ids)},
        worker(bell_, on_host, width, patience),
        doorbell(worker, bell_memory_) {}

 private:
  MappedMemory bell_memory_, x_, out_, weights_, ids_;
  Bell& bell_;

 public:
  const Exchange on_host, on_device;
  HostWorker worker;
  const Doorbell doorbell;
};

}  // namespace moe::gpu
