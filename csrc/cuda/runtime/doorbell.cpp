#include "cuda/runtime/doorbell.h"

#include <stdexcept>

namespace moe::gpu {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kProbePatience = 60s;
constexpr auto kSpinTime = 2ms;

void check_driver(CUresult status) {
  if (status == CUDA_SUCCESS) return;
  throw std::runtime_error("a stream memory operation failed with CUDA error " + std::to_string(status) +
                           ". Run `moe-plugin selftest --device cuda` to check this GPU.");
}

void ring_from_host(void* data) {
  HostWorker& worker = *static_cast<HostWorker*>(data);
  worker.bell().done = 0;
  worker.bell().ready = 1;
  worker.wake();
}

void await_on_host(void* data) {
  const Bell& bell = static_cast<HostWorker*>(data)->bell();
  for (const auto start = Clock::now(); !bell.done && !bell.failed;) {
    Clock::now() - start < kSpinTime ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
  }
}

}  // namespace

Doorbell::Doorbell(HostWorker& worker, const MappedMemory& bell_memory)
    : worker_(worker),
      ready_(reinterpret_cast<CUdeviceptr>(bell_memory.on_device(&worker.bell().ready))),
      done_(reinterpret_cast<CUdeviceptr>(bell_memory.on_device(&worker.bell().done))),
      write_(find("cuStreamWriteValue32")),
      wait_(find("cuStreamWaitValue32")) {
  if (write_ && wait_ && survives_replay()) return;
  write_ = wait_ = nullptr;
  if (!survives_replay()) {
    throw std::runtime_error(
        "this GPU's driver can replay neither stream memory operations nor host functions in a graph. Update the "
        "driver, or put every expert on the GPU.");
  }
}

// Through the runtime, so that building needs no driver.
Doorbell::MemoryOperation Doorbell::find(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status = cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr);
#else
  const cudaError_t status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, nullptr);
#endif
  return succeeded(status) ? reinterpret_cast<MemoryOperation>(function) : nullptr;
}

void Doorbell::clear(cudaStream_t stream) const {
  if (write_) check_driver(write_(stream, done_, 0, CU_STREAM_WRITE_VALUE_DEFAULT));
}

// The default write comes after a system-wide fence, so the host sees the inputs first.
void Doorbell::ring(cudaStream_t stream) const {
  if (write_) return check_driver(write_(stream, ready_, 1, CU_STREAM_WRITE_VALUE_DEFAULT));
  check(cudaLaunchHostFunc(stream, ring_from_host, &worker_), "calling the CPU");
}

void Doorbell::await(cudaStream_t stream) const {
  if (wait_) return check_driver(wait_(stream, done_, 1, CU_STREAM_WAIT_VALUE_EQ));
  check(cudaLaunchHostFunc(stream, await_on_host, &worker_), "waiting for the CPU");
}

// Captures an empty request, and replays it twice.
bool Doorbell::survives_replay() const {
  const Stream stream = new_stream();
  check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal), "capturing a graph");
  bool captured = true;
  try {
    clear(stream.get());
    ring(stream.get());
    await(stream.get());
  } catch (const std::runtime_error&) {
    captured = false;
  }
  cudaGraph_t graph = nullptr;
  captured &= succeeded(cudaStreamEndCapture(stream.get(), &graph));
  const Owned<cudaGraph_t, cudaGraphDestroy> own_graph(graph);
  cudaGraphExec_t executable;
  if (!captured || !succeeded(cudaGraphInstantiateWithFlags(&executable, graph, 0))) return false;
  const Owned<cudaGraphExec_t, cudaGraphExecDestroy> own_executable(executable);

  for (int replay = 0; replay < 2; ++replay) {
    const uint64_t before = worker_.answered();
    if (!succeeded(cudaGraphLaunch(executable, stream.get()))) return false;
    cudaError_t status;
    for (const auto start = Clock::now(); (status = cudaStreamQuery(stream.get())) == cudaErrorNotReady;) {
      if (Clock::now() - start > kProbePatience) break;
      std::this_thread::sleep_for(100us);
    }
    check(status, "trying the hand-off to the CPU");
    if (worker_.answered() != before + 1) return false;
  }
  return true;
}

}  // namespace moe::gpu
