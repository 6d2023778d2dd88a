#include "cpu/runtime/pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cfenv>
#include <chrono>
#include <stdexcept>
#include <string>
#include <system_error>
#include <thread>
#include <utility>

namespace moe {
namespace {

enum State : uint32_t { kIdle, kAsleep, kOffered, kWorking, kDismissed };

// Long enough to bridge the phases of a layer. Any longer takes the core from torch's own threads.
constexpr std::chrono::microseconds kSpinTime{50};

template <class Condition>
bool spin_until(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int round = 0; round < 16; ++round) {
      if (condition()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

void futex(std::atomic<State>& state, int operation, uint32_t value) {
  syscall(SYS_futex, &state, operation, value, nullptr, nullptr, 0);
}

// A caller may flush subnormals or round differently, and a result must not depend on which thread computed it.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace

struct alignas(64) Pool::Worker {
  static constexpr int kAnyCore = -1, kNotPlaced = -2;

  std::atomic<State> state{kIdle};
  int thread_index = 0;
  int core = kNotPlaced;
  std::thread thread;

  void tell(State news) {
    if (state.exchange(news) == kAsleep) futex(state, FUTEX_WAKE_PRIVATE, 1);
  }

  bool move(State from, State to) { return state.compare_exchange_strong(from, to); }

  // Best effort: a refusal costs speed only. Unpinning matters too, since a thread inherits its creator's mask.
  void place(int new_core, const std::vector<int>& core_of_cpu) {
    if (std::exchange(core, new_core) == new_core) return;
    std::vector<cpu_set_t> mask(core_of_cpu.size() / CPU_SETSIZE + 1);
    const size_t bytes = mask.size() * sizeof(cpu_set_t);
    for (size_t cpu = 0; cpu < core_of_cpu.size(); ++cpu) {
      if (core == kAnyCore ? core_of_cpu[cpu] >= 0 : core_of_cpu[cpu] == core) CPU_SET_S(cpu, bytes, mask.data());
    }
    pthread_setaffinity_np(thread.native_handle(), bytes, mask.data());
  }
};

Pool::Pool() = default;

Pool::~Pool() {
  for (auto& worker : workers_) worker->tell(kDismissed);
  for (auto& worker : workers_) worker->thread.join();
}

void Pool::set_cores(std::vector<int> core_of_cpu) {
  core_of_cpu_ = std::move(core_of_cpu);
  cores_ = 0;
  for (const int core : core_of_cpu_) cores_ = std::max(cores_, core + 1);
  for (auto& worker : workers_) worker->core = Worker::kNotPlaced;
}

void Pool::start_workers(int count) {
  workers_.reserve(count);
  while (int(workers_.size()) < count) {
    auto worker = std::make_unique<Worker>();
    try {
      worker->thread = std::thread(&Pool::serve, this, std::ref(*worker));
    } catch (const std::system_error& error) {
      throw std::runtime_error("could not start thread " + std::to_string(workers_.size() + 1) + " (" + error.what() +
                               "); ask for fewer threads, or raise the limit on processes");
    }
    pthread_setname_np(worker->thread.native_handle(), "moe-plugin");
    workers_.push_back(std::move(worker));
  }
}

int Pool::callers_core() const {
  const size_t cpu = sched_getcpu();
  return cpu < core_of_cpu_.size() ? core_of_cpu_[cpu] : -1;
}

void Pool::run_erased(int threads, int tasks, const void* function, Call call) {
  const int helpers = std::min(threads, tasks) - 1;
  // The caller is not ours to pin. So each core has a worker, and the one on the caller's core sits the job out.
  const bool pinned = threads == cores_;
  if (helpers > 0) start_workers(pinned ? threads : helpers);
  const int taken = pinned ? callers_core() : -1;
  const auto index_of = [&](int helper) { return helper + (taken >= 0 && helper >= taken); };

  function_ = function;
  call_ = call;
  threads_ = helpers + 1;
  if (int(ranges_.size()) < threads_) ranges_ = std::vector<Range>(threads_);
  for (int thread = 0; thread < threads_; ++thread) {
    ranges_[thread].next.store(int64_t{tasks} * thread / threads_, std::memory_order_relaxed);
    ranges_[thread].end = int64_t{tasks} * (thread + 1) / threads_;
  }
  for (int helper = 0; helper < helpers; ++helper) {
    workers_[index_of(helper)]->place(pinned ? index_of(helper) : Worker::kAnyCore, core_of_cpu_);
  }
  for (int helper = 0; helper < helpers; ++helper) {
    Worker& worker = *workers_[index_of(helper)];
    worker.thread_index = helper + 1;
    worker.tell(kOffered);
  }
  take_tasks(0);
  for (int helper = 0; helper < helpers; ++helper) {
    Worker& worker = *workers_[index_of(helper)];
    if (worker.move(kOffered, kIdle)) continue;
    while (!spin_until([&] { return worker.state != kWorking; })) sched_yield();
  }
  if (failed_) {
    failed_ = false;
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

void Pool::serve(Worker& worker) {
  while (worker.state != kDismissed) {
    if (!spin_until([&] { return worker.state != kIdle; }) && worker.move(kIdle, kAsleep)) {
      while (worker.state == kAsleep) futex(worker.state, FUTEX_WAIT_PRIVATE, kAsleep);
    }
    if (worker.move(kOffered, kWorking)) {
      take_tasks(worker.thread_index);
      worker.state = kIdle;
    }
  }
}

void Pool::take_tasks(int thread) noexcept {
  const DefaultFloatMode mode;
  try {
    for (int offset = 0; offset < threads_; ++offset) {
      Range& range = ranges_[(thread + offset) % threads_];
      // Looking first leaves the line of a finished range shared among all who pass by.
      while (range.next.load(std::memory_order_relaxed) < range.end && !failed_.load(std::memory_order_relaxed)) {
        const int task = range.next.fetch_add(1, std::memory_order_relaxed);
        if (task < range.end) call_(function_, task, thread);
      }
    }
  } catch (...) {
    if (!failed_.exchange(true)) error_ = std::current_exception();
  }
}

}  // namespace moe
