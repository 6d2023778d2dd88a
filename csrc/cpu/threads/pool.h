// The thread pool that runs the CPU's kernels.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <vector>

#include "cpu/threads/team.h"
#include "cpu/threads/topology.h"

namespace moe {

// The threads that share a job with the thread that calls. One job runs at a time.
//
// Each thread starts on a range of consecutive tasks, so it can prefetch for the next one and shares no counter. Then
// it helps its team, and then the other teams of its node. The caller's own work grows with the teams, not with the
// threads, and no cache line is written by all.
class Pool {
 public:
  Pool();
  ~Pool();

  // Tells the pool which cores it has.
  // A job with as many threads as cores is pinned to them. Any other shares the machine with someone, and its threads
  // are only kept on their nodes.
  void set_topology(Topology topology);
  const Topology& topology() const { return topology_; }

  // Keeps the group's waking workers from sleeping for this long, unless they outnumber the cores. They give way to any
  // other thread.
  void stay_awake(const ThreadGroup& thread_group, Microseconds time);

  // Calls function(share, task, thread) for every task below tasks_of(share), on that share's threads. Only when they
  // are long overdue does the caller step in. Rethrows the first exception.
  template <class Count, class Function>
  void run_on_nodes(const ThreadGroup& thread_group, const Count& tasks_of, const Function& function) {
    parts_.clear();
    for (int share = 0; share < int(thread_group.shares.size()); ++share) parts_.push_back({.tasks = tasks_of(share)});
    run_parts(thread_group, seat_of_caller(thread_group), &function, call_erased<Function>);
  }

  // Calls function(task, thread) for every task, on any node.
  template <class Function>
  void run(const ThreadGroup& thread_group, int tasks, const Function& function) {
    const auto renumbered = [&](int share, int task, int thread) { function(parts_[share].first_task + task, thread); };
    const Seat caller = seat_of_caller(thread_group);
    divide(thread_group, tasks, caller.share);
    run_parts(thread_group, caller, &renumbered, call_erased<decltype(renumbered)>);
  }

 private:
  struct Table;
  using Tables = std::vector<std::unique_ptr<Table>>;
  using Call = void (*)(const void*, int share, int task, int thread);

  // What one share does in a job.
  struct Part {
    int tasks = 0, first_task = 0;
    int seats = 0, first_thread = 0;
    Tables* tables = nullptr;

    int teams() const { return (seats + Team::kSize - 1) / Team::kSize; }
  };

  struct Seat {
    int share, index;
  };

  template <class Function>
  static void call_erased(const void* function, int share, int task, int thread) {
    (*static_cast<const Function*>(function))(share, task, thread);
  }

  Seat seat_of_caller(const ThreadGroup& thread_group) const;
  void divide(const ThreadGroup& thread_group, int tasks, int first_share);
  void run_parts(const ThreadGroup& thread_group, Seat caller, const void* function, Call call);
  void start_workers(const ThreadGroup& thread_group, int share, int vacant_seat);
  bool drained(const Part& part) const;
  void take_tasks(Seat seat, int thread) noexcept;
  void take_range(int share, int seat, int thread);

  Topology topology_;
  std::exception_ptr error_;

  // What the workers read.
  alignas(kApart) std::vector<Part> parts_;  // by share
  const void* function_ = nullptr;
  Call call_ = nullptr;
  // Tasks are numbered on from job to job, so that no counter has to be reset.
  uint64_t first_number_ = 1;
  Microseconds awake_time_{0};
  std::atomic<bool> failed_{false};

  alignas(kApart) std::atomic<Moment> awake_until_{};
  alignas(kApart) std::map<int, Tables> tables_;  // by node
};

}  // namespace moe
