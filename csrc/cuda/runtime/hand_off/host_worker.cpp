#include "cuda/runtime/hand_off/host_worker.h"

#include <pthread.h>

#include <stdexcept>

#include "common/affinity.h"

namespace moe::gpu {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// The worker spins through the gaps between layers and steps, then polls often, and then seldom.
constexpr auto kSpinTime = 20ms;
constexpr auto kAlertTime = 1000ms;
constexpr auto kShortNap = 250us;
constexpr auto kLongNap = 10000us;

constexpr auto kWatchInterval = 200ms;
constexpr auto kReleaseInterval = 10ms;
constexpr int kTokensPerPatience = 1024;

}  // namespace

HostWorker::HostWorker(Bell& bell, const Exchange& exchange, Outbox& outbox, int width, Seconds patience)
    : bell_(bell), exchange_(exchange), outbox_(outbox), width_(width), patience_(patience) {
  try {
    worker_ = std::thread(&HostWorker::serve, this);
    watchdog_ = std::thread(&HostWorker::watch, this);
  } catch (const std::system_error&) {
    stop();
    throw std::runtime_error("the system refused another thread; raise the limit (ulimit -u, or the container's)");
  }
  pthread_setname_np(worker_.native_handle(), "moe-doorbell");
  pthread_setname_np(watchdog_.native_handle(), "moe-watchdog");
  // On the engine's one CPU, each answer would wait for a time slice, since the engine spins while it waits for CUDA.
  const CpuSet allowed = CpuSet::of_process();
  allowed.confine(worker_);
  allowed.confine(watchdog_);
}

HostWorker::~HostWorker() { stop(); }

void HostWorker::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  worker_sleep_.notify_one();
  watchdog_sleep_.notify_one();
  for (std::thread* thread : {&worker_, &watchdog_}) {
    if (thread->joinable()) thread->join();
  }
}

void HostWorker::wake() {
  {
    const std::lock_guard lock(mutex_);
    woken_ = true;
  }
  worker_sleep_.notify_one();
}

void HostWorker::fail(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (has_failed()) return;
  outbox_.fill_with_nan();  // before any wait can end
  failure_ = reason;
  has_failed_ = true;
  watchdog_sleep_.notify_one();
}

void HostWorker::throw_if_failed() const {
  if (!has_failed()) return;
  const std::lock_guard lock(mutex_);
  throw std::runtime_error("the CPU's share of a layer failed, and outputs since then are NaN: " + failure_ +
                           ". Restart the process.");
}

void HostWorker::serve() {
  for (auto last_need = Clock::now(); !stopping_ && !has_failed();) {
    if (bell_.ready) {
      answer();
      last_need = Clock::now();
    } else if (woken_.exchange(false)) {
      last_need = Clock::now();
    } else if (const auto idle = Clock::now() - last_need; idle < kSpinTime) {
      std::this_thread::yield();
    } else {
      std::unique_lock lock(mutex_);
      worker_sleep_.wait_for(lock, idle < kAlertTime ? kShortNap : kLongNap, [&] { return stopping_ || woken_; });
    }
  }
}

void HostWorker::answer() {
  const Request request = bell_.request;
  request_tokens_ = request.tokens;
  const auto matrix = [](const void* start, Dtype type, int columns) {
    return Matrix{static_cast<const uint8_t*>(start), type, columns, 1};
  };
  const Batch batch{.x = matrix(exchange_.x, request.x_type, width_ * sizeof(uint32_t) / size_of(request.x_type)),
                    .ids = matrix(exchange_.ids, Dtype::kI32, request.top_k),
                    .weights = matrix(exchange_.weights, Dtype::kF32, request.top_k),
                    .out = reinterpret_cast<uint8_t*>(exchange_.out),
                    .tokens = request.tokens,
                    .top_k = request.top_k,
                    .has_float_output = !is_next_narrow_.exchange(false),
                    .awake_microseconds = request.awake_microseconds};
  bell_.is_cpu_idle = 0;
  if (const char* error = request.tokens ? request.forward(request.handle, &batch) : nullptr) fail(error);
  bell_.is_cpu_idle = 1;
  const std::lock_guard lock(mutex_);
  outbox_.publish(size_t(request.tokens) * width_ * size_of(batch.out_type()));
  ++answered_;
  bell_.ready = 0;
  bell_.done = 1;
}

// It counts its own naps and not the clock, so that a process that was paused is not taken for stuck.
void HostWorker::watch() {
  Seconds waited{0};
  for (uint64_t last_answered = 0; !stopping_;) {
    const uint64_t answered = answered_;
    waited = bell_.ready && answered == last_answered ? waited + Seconds(kWatchInterval) : Seconds{0};
    last_answered = answered;
    if (waited > patience_ * (1 + request_tokens_ / kTokensPerPatience)) {
      fail("it gave no answer in " + std::to_string(int(waited.count())) + " s");
    }
    std::unique_lock lock(mutex_);
    if (has_failed()) bell_.done = bell_.is_cpu_idle = 1;
    if (!stopping_) watchdog_sleep_.wait_for(lock, has_failed() ? kReleaseInterval : kWatchInterval);
  }
}

}  // namespace moe::gpu
