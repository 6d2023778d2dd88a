// The CPU's side of the hand-off.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

#include "cuda/kernels/arguments.h"
#include "cuda/runtime/hand_off/outbox.h"

namespace moe::gpu {

// The flags by which a stream and the host thread signal each other, in memory that the GPU can reach.
//
// A graph freezes the values that it writes and waits for, so these are flags and not counts: the stream sends the
// inputs and sets `ready`, the host clears `ready` and sets `done`, and the stream waits for `done` and clears it. So
// `done` is set only between an answer and the wait that takes it.
struct Bell {
  alignas(128) std::atomic<uint32_t> ready{0};
  alignas(128) std::atomic<uint32_t> done{0};
  // Zero while the CPU's share runs. Only the host writes it, so a stream that waits for it waits for no other stream.
  alignas(128) std::atomic<uint32_t> is_cpu_idle{1};
  alignas(128) Request request{};
};

// The thread that runs the CPU's share when `ready` is set, and its watchdog. Neither makes a CUDA call or takes the
// GIL, since whoever holds those may be waiting for the stream.
class HostWorker {
 public:
  using Seconds = std::chrono::duration<double>;

  HostWorker(Bell& bell, const Exchange& exchange, Outbox& outbox, int width, Seconds patience);
  ~HostWorker();

  Bell& bell() const { return bell_; }
  // Returns the number of requests that it has answered.
  uint64_t answered() const { return answered_; }

  // Makes the thread spin in expectation of a request. A write from the GPU wakes no thread, so without this the first
  // request after a pause waits for the next poll.
  void wake();

  // Makes the next answer have the type of its inputs, and not fp32. No request may be pending.
  void narrow_next_answer() { is_next_narrow_ = true; }

  // Fails the hand-off for good. From then on every wait ends unanswered, and the CPU's share is NaN.
  void fail(const std::string& reason);
  bool has_failed() const { return has_failed_; }
  void throw_if_failed() const;

 private:
  void serve();
  void answer();
  void watch();
  void stop();

  Bell& bell_;
  const Exchange exchange_;
  Outbox& outbox_;
  const int width_;
  const Seconds patience_;
  std::atomic<uint64_t> answered_{0};
  std::atomic<int> request_tokens_{0};
  std::atomic<bool> stopping_{false};
  std::atomic<bool> woken_{false};
  std::atomic<bool> is_next_narrow_{false};
  std::atomic<bool> has_failed_{false};

  mutable std::mutex mutex_;
  std::condition_variable worker_sleep_, watchdog_sleep_;
  std::string failure_;
  std::thread worker_, watchdog_;
};

}  // namespace moe::gpu
