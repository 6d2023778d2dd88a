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
  worker.bell().done = 0;
}

CUstreamBatchMemOpParams wait_until_set(CUdeviceptr flag) {
  CUstreamBatchMemOpParams operation{};
  operation.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
  operation.waitValue.address = flag;
  operation.waitValue.value = 1;
  operation.waitValue.flags = CU_STREAM_WAIT_VALUE_EQ;
  return operation;
}

// The default write comes after a system-wide fence, so the host sees the stream's earlier writes first.
CUstreamBatchMemOpParams write(CUdeviceptr flag, uint32_t value) {
  CUstreamBatchMemOpParams operation{};
  operation.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
  operation.writeValue.address = flag;
  operation.writeValue.value = value;
  operation.writeValue.flags = CU_STREAM_WRITE_VALUE_DEFAULT;
  return operation;
}

}  // namespace

Doorbell::Doorbell(HostWorker& worker, const MappedMemory& bell_memory, Way way)
    : worker_(worker),
      way_(way),
      ready_(reinterpret_cast<CUdeviceptr>(bell_memory.on_device(&worker.bell().ready))),
      done_(reinterpret_cast<CUdeviceptr>(bell_memory.on_device(&worker.bell().done))),
      is_resting_(reinterpret_cast<CUdeviceptr>(bell_memory.on_device(&worker.bell().is_resting))),
      batch_(reinterpret_cast<decltype(batch_)>(driver_function("cuStreamBatchMemOp"))) {}

void Doorbell::ring(cudaStream_t stream) const {
  if (uses_host_functions()) return check(cudaLaunchHostFunc(stream, ring_from_host, &worker_), "calling the CPU");
  check_driver(enqueue(stream, {write(ready_, 1)}));
}

// A stream may evaluate a wait before its earlier kernels have run, so no kernel could clear the flag in time. Memory
// operations keep their order among themselves.
void Doorbell::await(cudaStream_t stream) const {
  if (uses_host_functions()) return check(cudaLaunchHostFunc(stream, await_on_host, &worker_), "waiting for the CPU");
  check_driver(enqueue(stream, {wait_until_set(done_), write(done_, 0)}));
}

void Doorbell::await_rest(cudaStream_t stream) const { check_driver(enqueue(stream, {wait_until_set(is_resting_)})); }

void Doorbell::answer(cudaStream_t stream) const {
  if (!uses_host_functions()) enqueue(stream, {write(done_, 1)});
}

CUresult Doorbell::enqueue(cudaStream_t stream, std::vector<CUstreamBatchMemOpParams> operations) const {
  return batch_ ? batch_(stream, operations.size(), operations.data(), 0) : CUDA_ERROR_NOT_SUPPORTED;
}

}  // namespace moe::gpu
