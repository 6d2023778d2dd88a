#include "cuda/runtime/hand_off/doorbell.h"

namespace moe::gpu {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kSpinTime = 2ms;

void ring_from_host(void* data) {
  HostWorker& worker = *static_cast<HostWorker*>(data);
  worker.bell().ready = 1;
  worker.wake();
}

void await_on_host(void* data) {
  const HostWorker& worker = *static_cast<HostWorker*>(data);
  for (const auto start = Clock::now(); !worker.bell().done && !worker.has_failed();) {
    if (Clock::now() - start < kSpinTime) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(50us);
    }
  }
  worker.bell().done = 0;
}

}  // namespace

Doorbell::Doorbell(HostWorker& worker, const MappedMemory& bell_memory, HandOffMethod method)
    : worker_(worker),
      method_(method),
      ready_(reinterpret_cast<CUdeviceptr>(bell_memory.on_device(&worker.bell().ready))),
      done_(reinterpret_cast<CUdeviceptr>(bell_memory.on_device(&worker.bell().done))),
      is_cpu_idle_(reinterpret_cast<CUdeviceptr>(bell_memory.on_device(&worker.bell().is_cpu_idle))) {}

void Doorbell::ring(cudaStream_t stream) const {
  if (uses_host_functions()) {
    check(cudaLaunchHostFunc(stream, ring_from_host, &worker_), "calling the CPU");
  } else {
    operations_.enqueue(stream, {write_flag(ready_, 1)});
  }
}

// A stream may evaluate a wait before its earlier kernels have run, so no kernel could clear the flag in time. Memory
// operations keep their order among themselves.
void Doorbell::await(cudaStream_t stream) const {
  if (uses_host_functions()) {
    check(cudaLaunchHostFunc(stream, await_on_host, &worker_), "waiting for the CPU");
  } else {
    operations_.enqueue(stream, {wait_until_set(done_), write_flag(done_, 0)});
  }
}

void Doorbell::await_idle_cpu(cudaStream_t stream) const {
  operations_.enqueue(stream, {wait_until_set(is_cpu_idle_)});
}

void Doorbell::answer(cudaStream_t stream) const {
  if (!uses_host_functions()) operations_.try_enqueue(stream, {write_flag(done_, 1)});
}

}  // namespace moe::gpu
