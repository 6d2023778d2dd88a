// The thread pool that runs the CPU's kernels.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <vector>

#include "cpu/threads/openmp.h"
#include "cpu/threads/team.h"
#include "cpu/threads/thread_trial.h"
#include "cpu/threads/topology.h"

namespace moe {

// The threads that share a job with the thread that calls. One job runs at a time.
//
// Each thread starts on a range of consecutive tasks, so it can prefetch for the next one and shares no counter. Then
// it helps its team, and then the other teams of its node. The caller's own work grows with the teams, not with the
// threads, and no cache line is written by all.
class Pool {
 public:
  // How many of a group's threads take part in a job. They are evenly spaced among its seats, and so among the L3
  // caches. The others sleep, and no worker changes its cores.
  struct Limit {
    int eighths = 8;       // of each node's threads
    int idle_threads = 0;  // at least this many of the largest share's are left out

    int working_threads(const ThreadGroup& thread_group, int share) const;
    int working_threads(const ThreadGroup& thread_group) const;
  };

  Pool();
  ~Pool();

  // Tells the pool which cores it has. Each worker is pinned to those of its seat.
  void set_topology(Topology topology);
  const Topology& topology() const { return topology_; }

  // Runs jobs on the caller's OpenMP threads where those are about as many as the job's, and on one NUMA node. They
  // spin between an engine's own operations, and would take the cores from our workers.
  void share_threads_with(OpenMp openmp) { openmp_ = openmp; }

  // Sets the limit for the jobs that follow.
  void set_limit(Limit limit) { limit_ = limit; }
  const Limit& limit() const { return limit_; }
  // Lets groups of that many threads decode on fewer, where that proves faster.
  void tune(int threads) { tuned_threads_ = threads; }
  // Returns the trial for decoding batches of that size, or null if the group is not tuned. All layers share it, since
  // a worker that only some of them used would have to be woken for each.
  ThreadTrial* trial(const ThreadGroup& thread_group, int tokens);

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

  // A node's workers, and how its cores are dealt out to them.
  struct Node {
    int seats = 0;
    std::vector<int> seat_of_core;
    Tables tables;
  };

  // What one share does in a job. Its tasks are cut into a range for each thread that takes part.
  struct Part {
    int tasks = 0;
    int first_task = 0;
    int seats = 0;    // all of the share's threads
    int working = 0;  // those within the limit
    int ranges = 0;
    int first_thread = 0;
    Tables* tables = nullptr;

    int seat_of(int range) const { return range * seats / working; }
    // Returns a seat's range, or else that of the next seat which has one.
    int range_at(int seat) const { return (seat * working + seats - 1) / seats; }
    // Returns the range that the caller takes in place of a worker, if it is on that seat.
    int range_of_caller(int seat) const { return std::max(std::min(range_at(seat), ranges - 1), 0); }
    int teams() const { return ranges ? seat_of(ranges - 1) / Team::kSize + 1 : 0; }
    int tables_of_ranges() const { return (ranges + Team::kSize - 1) / Team::kSize; }
    uint32_t members_of_team(int team, int callers_range) const;
  };

  struct Seat {
    int share, index;
  };

  template <class Function>
  static void call_erased(const void* function, int share, int task, int thread) {
    (*static_cast<const Function*>(function))(share, task, thread);
  }

  Node& node_of(const Share& share);
  Seat seat_of_caller(const ThreadGroup& thread_group);
  void divide(const ThreadGroup& thread_group, int tasks, int first_share);
  void run_parts(const ThreadGroup& thread_group, Seat caller, const void* function, Call call);
  bool fits_openmp(const ThreadGroup& thread_group) const;
  void run_on_openmp();
  void run_on_workers(const ThreadGroup& thread_group, Seat caller);
  void add_tables(const Share& share, Part& part);
  void start_workers(const ThreadGroup& thread_group, int share, int callers_range);
  bool drained(const Part& part) const;
  void take_tasks(int share, int first_range, int thread) noexcept;
  void take_range(int share, int range, int thread);

  Topology topology_;
  OpenMp openmp_;
  Limit limit_;
  int tuned_threads_ = 0;
  ThreadTrial trials_[3];  // by size of batch
  std::exception_ptr error_;

  // What the workers read.
  alignas(kNoSharingBytes) std::vector<Part> parts_;  // by share
  const void* function_ = nullptr;
  Call call_ = nullptr;
  // Tasks are numbered on from job to job, so that no counter has to be reset.
  uint64_t first_number_ = 1;
  Microseconds awake_time_{0};
  std::atomic<bool> failed_{false};

  alignas(kNoSharingBytes) std::atomic<Moment> awake_until_{};
  alignas(kNoSharingBytes) std::map<int, Node> nodes_;
};

}  // namespace moe
