#include "cuda/runtime/doorbell.h"

#include <stdexcept>

namespace moe::gpu {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kSpinTime = 2ms;

void check_driver(CUresult status) {
  if (status == CUDA_SUCCESS) return;
  throw std::runtime_error(
      "a stream memory operation failed with CUDA error " + std::to_string(status) +
      ". Try --moe-hand-off host-functions, and check this GPU with `moe-plugin selftest --device cuda`.");
}

void ring_from_host(void* data) {
  HostWorker& worker = *static_cast<HostWorker*>(data);
  worker.bell().ready = 1;
  worker.wake();
}

void await_on_host(void* data) {
  const HostWorker& worker = *static_cast<HostWorker*>(data);
  for (const auto start = Clock::now(); !worker.bell().done && !worker.has_failed();) {
    Clock::now() - start < kSpinTime ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
  }
}

}  // namespace

Doorbell::Doorbell(HostWorker& worker, const MappedMemory& bell_memory, Way way)
    : worker_(worker),
      way_(way),
      ready_(reinterpret_cast<CUdeviceptr>(bell_memory.on_device(&worker.bell().ready))),
      done_(reinterpret_cast<CUdeviceptr>(bell_memory.on_device(&worker.bell().done))),
      is_resting_(reinterpret_cast<CUdeviceptr>(bell_memory.on_device(&worker.bell().is_resting))),
      write_(reinterpret_cast<MemoryOperation>(driver_function("cuStreamWriteValue32"))),
      wait_(reinterpret_cast<MemoryOperation>(driver_function("cuStreamWaitValue32"))) {}

// The default write comes after a system-wide fence, so the host sees the inputs first.
void Doorbell::ring(cudaStream_t stream) const {
  if (uses_host_functions()) return check(cudaLaunchHostFunc(stream, ring_from_host, &worker_), "calling the CPU");
  check_driver(write_ ? write_(stream, ready_, 1, CU_STREAM_WRITE_VALUE_DEFAULT) : CUDA_ERROR_NOT_SUPPORTED);
}

void Doorbell::await(cudaStream_t stream) const {
  if (uses_host_functions()) return check(cudaLaunchHostFunc(stream, await_on_host, &worker_), "waiting for the CPU");
  check_driver(wait_ ? wait_(stream, done_, 1, CU_STREAM_WAIT_VALUE_EQ) : CUDA_ERROR_NOT_SUPPORTED);
}

void Doorbell::await_rest(cudaStream_t stream) const {
  if (!uses_host_functions()) check_driver(wait_(stream, is_resting_, 1, CU_STREAM_WAIT_VALUE_EQ));
}

void Doorbell::answer(cudaStream_t stream) const {
  if (!uses_host_functions() && write_) write_(stream, done_, 1, CU_STREAM_WRITE_VALUE_DEFAULT);
}

}  // namespace moe::gpu
