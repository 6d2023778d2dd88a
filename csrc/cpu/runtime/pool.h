#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <vector>

namespace moe {

// The threads that share a job with the thread that calls. One job runs at a time.
//
// Each thread starts on a range of consecutive tasks, so it can prefetch for the next one and shares no counter, and
// then helps with the others' ranges. The caller takes back its offer from any worker that has not started by the time
// the tasks run out. So a worker that the system does not schedule slows a job down but never holds it up.
class Pool {
 public:
  Pool();
  ~Pool();

  // For every CPU, the index of its physical core among those that this process may fill, or -1. A job with as many
  // threads as cores is pinned to them. Any other shares the machine with someone, and is not.
  void set_cores(std::vector<int> core_of_cpu);
  const std::vector<int>& cores() const { return core_of_cpu_; }

  // Calls function(task, thread) for every task, with thread < threads, and rethrows the first exception.
  template <class Function>
  void run(int threads, int tasks, const Function& function) {
    run_erased(threads, tasks, &function,
               [](const void* erased, int task, int thread) { (*static_cast<const Function*>(erased))(task, thread); });
  }

 private:
  struct Worker;
  struct alignas(64) Range {
    std::atomic<int> next;
    int end;
  };
  using Call = void (*)(const void*, int task, int thread);

  void run_erased(int threads, int tasks, const void* function, Call call);
  void start_workers(int count);
  int callers_core() const;
  void serve(Worker& worker);
  void take_tasks(int thread) noexcept;

  std::vector<std::unique_ptr<Worker>> workers_;
  std::vector<int> core_of_cpu_;
  int cores_ = 0;
  std::exception_ptr error_;

  alignas(64) const void* function_ = nullptr;
  Call call_ = nullptr;
  std::vector<Range> ranges_;  // by thread
  int threads_ = 0;
  std::atomic<bool> failed_{false};
};

}  // namespace moe
