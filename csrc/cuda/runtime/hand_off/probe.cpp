#include "cuda/runtime/hand_off/probe.h"

#include <future>
#include <optional>
#include <stdexcept>

#include "cuda/runtime/graph.h"
#include "cuda/runtime/hand_off/hand_off.h"

namespace moe::gpu {
namespace {

using namespace std::chrono_literals;
using Seconds = HostWorker::Seconds;

constexpr int kPatienceToRelease = 6;  // times that to answer, since giving up on it stops the start

// Replays an empty request. It has a hand-off of its own, so that nothing of a failed try reaches a real one.
class Probe {
 public:
  Probe(HandOffMethod method, Seconds patience) : patience_(patience), hand_off_(1, 1, 1, patience, method) {}

  bool succeeds() { return capture() && replay() && replay(); }

  // Ends whatever still waits, and returns whether that worked.
  bool end_waits() {
    if (status_within(0s, stream_) != cudaErrorNotReady) return true;
    hand_off_.worker.fail("the probe got no answer");
    hand_off_.doorbell.answer(rescuer_.get());
    const Seconds limit = kPatienceToRelease * patience_;
    return status_within(limit, rescuer_) != cudaErrorNotReady && status_within(limit, stream_) != cudaErrorNotReady;
  }

 private:
  bool capture() {
    try {
      graph_.emplace(stream_.get(), [&] {
        hand_off_.doorbell.ring(stream_.get());
        hand_off_.doorbell.await(stream_.get());
      });
    } catch (const std::runtime_error&) {
      return false;
    }
    return true;
  }

  bool replay() {
    HostWorker& worker = hand_off_.worker;
    const uint64_t before = worker.answered();
    // The launch itself may block, as under CUDA_LAUNCH_BLOCKING, and then only another thread can end the wait.
    std::promise<void> launched;
    const auto alarm = std::async(std::launch::async, [&, future = launched.get_future()] {
      if (future.wait_for(patience_) == std::future_status::timeout) worker.fail("the probe got no answer");
    });
    const bool is_launched = succeeded(graph_->launch(stream_.get()));
    launched.set_value();
    return is_launched && status_within(patience_, stream_) == cudaSuccess && !worker.has_failed() &&
           worker.answered() == before + 1;
  }

  static cudaError_t status_within(Seconds limit, const Stream& stream) {
    for (const auto start = std::chrono::steady_clock::now();; std::this_thread::sleep_for(100us)) {
      const bool is_late = std::chrono::steady_clock::now() - start >= limit;
      const cudaError_t status = cudaStreamQuery(stream.get());
      if (succeeded(status) || status != cudaErrorNotReady || is_late) return status;
    }
  }

  const Seconds patience_;
  HandOff hand_off_;
  const Stream stream_ = new_stream();
  const Stream rescuer_ = new_stream();
  std::optional<Graph> graph_;
};

bool works(HandOffMethod method, Seconds patience) {
  auto probe = std::make_unique<Probe>(method, patience);
  const bool succeeds = probe->succeeds();
  if (probe->end_waits()) return succeeds;
  static_cast<void>(probe.release());  // freeing it would wait for the stream
  throw std::runtime_error(
      "a stream of this GPU waits for the CPU, and nothing ends that wait. Restart the process with --moe-hand-off "
      "host-functions (or MOE_PLUGIN_HAND_OFF=host-functions), or update the driver.");
}

}  // namespace

HandOffMethod working_hand_off_method(bool may_use_memory_operations, bool may_use_host_functions, Seconds patience) {
  if (may_use_memory_operations && works(HandOffMethod::kMemoryOperations, patience))
    return HandOffMethod::kMemoryOperations;
  if (may_use_host_functions && works(HandOffMethod::kHostFunctions, patience)) return HandOffMethod::kHostFunctions;
  if (!may_use_memory_operations || !may_use_host_functions) {
    throw std::runtime_error(std::string("this GPU's driver cannot replay ") +
                             (may_use_host_functions ? "host functions" : "stream memory operations") +
                             " in a graph. Use --moe-hand-off auto, or update the driver.");
  }
  throw std::runtime_error(
      "this GPU's driver can replay neither stream memory operations nor host functions in a graph. Update the "
      "driver, or put every expert on the GPU.");
}

}  // namespace moe::gpu
