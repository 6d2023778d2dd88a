#include "cpu/threads/pool.h"

#include <algorithm>
#include <cfenv>
#include <utility>

namespace moe {
namespace {

// How long the caller leaves another node's tasks to that node's threads.
constexpr Microseconds kPatience{1000};
constexpr int kLeastTunedThreads = 8;  // fewer do not get in each other's way
constexpr int kNoRange = -1;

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

// A team's seats on a node, and how far eight ranges of its tasks have come. They are that team's ranges, unless a
// limit spaces the working threads out.
struct Pool::Table {
  struct alignas(kNoSharingBytes) Counter {
    std::atomic<uint64_t> number{0};
  };

  Table(Pool& pool, int first_seat)
      : team(
            [this, &pool, first_seat](int member) {
              const Part& part = pool.parts_[share];
              const int range = part.range_at(first_seat + member);
              pool.take_tasks(share, range, part.first_thread + range);
              return pool.awake_time_;
            },
            pool.awake_until_) {}

  Counter next[Team::kSize];  // of each range
  Counter drained;            // the job's first number, once all of those have run out
  int share = 0;
  uint32_t pinned = 0;  // the members that are on the cores of their seats
  uint32_t needed = 0;
  Team team;  // last, so that its threads end first
};

int Pool::Limit::working_threads(const ThreadGroup& thread_group, int share) const {
  const std::vector<Share>& shares = thread_group.shares;
  const int threads = shares[share].threads;
  const bool has_idle = idle_threads && share == std::ranges::max_element(shares, {}, &Share::threads) - shares.begin();
  return std::max(std::min((threads * eighths + 7) / 8, has_idle ? threads - idle_threads : threads), 1);
}

int Pool::Limit::working_threads(const ThreadGroup& thread_group) const {
  int threads = 0;
  for (size_t share = 0; share < thread_group.shares.size(); ++share) threads += working_threads(thread_group, share);
  return threads;
}

// Returns a bit for each member that has a range, but for the one whose range the caller takes.
uint32_t Pool::Part::members_of_team(int team, int callers_range) const {
  const int first_seat = team * Team::kSize;
  const int end = std::min(range_at(first_seat + Team::kSize), ranges);
  uint32_t members = 0;
  for (int range = range_at(first_seat); range < end; ++range) {
    if (range != callers_range) members |= 1 << (seat_of(range) - first_seat);
  }
  return members;
}

Pool::Pool() = default;
Pool::~Pool() = default;

void Pool::set_topology(Topology topology) {
  topology_ = std::move(topology);
  nodes_.clear();
}

// A larger batch does more arithmetic for each byte, so it can use more threads.
ThreadTrial* Pool::trial(const ThreadGroup& thread_group, int tokens) {
  if (thread_group.threads != tuned_threads_ || tuned_threads_ < kLeastTunedThreads) return nullptr;
  return &trials_[tokens == 1 ? 0 : tokens <= 4 ? 1 : 2];
}

void Pool::stay_awake(const ThreadGroup& thread_group, Microseconds time) {
  if (thread_group.threads > topology_.cores()) return;
  awake_until_.store(Moment::clock::now() + time, std::memory_order_relaxed);
  const Seat caller = seat_of_caller(thread_group);
  for (const auto& [number, node] : nodes_) {
    const size_t share = std::ranges::find(thread_group.shares, number, &Share::node) - thread_group.shares.begin();
    Part part{.seats = 1, .working = 1};  // with no range, for a node that the group does not use
    if (share < thread_group.shares.size()) {
      const int working = limit_.working_threads(thread_group, share);
      part = {.seats = thread_group.shares[share].threads, .working = working, .ranges = working};
    }
    const int callers_range = int(share) == caller.share ? part.range_of_caller(caller.index) : kNoRange;
    for (size_t index = 0; index < node.tables.size(); ++index)
      node.tables[index]->team.keep_awake(part.members_of_team(index, callers_range));
  }
}

// Returns the share's node, with its cores dealt out to the share's threads. A worker moves when it is next needed.
Pool::Node& Pool::node_of(const Share& share) {
  Node& node = nodes_[share.node];
  if (node.seats != share.threads) {
    node.seat_of_core = topology_.seat_of_cores(share.node, share.threads);
    node.seats = share.threads;
    for (const auto& table : node.tables) table->pinned = 0;
  }
  return node;
}

// The caller is not ours to pin. So it takes the seat of the core that it is on, whose worker sits the job out.
Pool::Seat Pool::seat_of_caller(const ThreadGroup& thread_group) {
  const int core = topology_.core_here();
  for (int share = 0; share < int(thread_group.shares.size()) && core != Topology::kNone; ++share) {
    if (thread_group.shares[share].node == topology_.node_of(core))
      return {share, std::max(node_of(thread_group.shares[share]).seat_of_core[core], 0)};
  }
  return {0, 0};
}

// Rounds in favour of the first share, so that a single task needs no other thread.
void Pool::divide(const ThreadGroup& thread_group, int tasks, int first_share) {
  parts_.assign(thread_group.shares.size(), {});
  int threads = 0;
  int given = 0;
  for (size_t offset = 0; offset < parts_.size(); ++offset) {
    const size_t share = (first_share + offset) % parts_.size();
    threads += thread_group.shares[share].threads;
    const int end = (int64_t{tasks} * threads + thread_group.threads - 1) / thread_group.threads;
    parts_[share] = {.tasks = end - given, .first_task = given};
    given = end;
  }
}

void Pool::add_tables(const Share& share, Part& part) {
  part.tables = &node_of(share).tables;
  while (int(part.tables->size()) < part.teams())
    part.tables->push_back(std::make_unique<Table>(*this, part.tables->size() * Team::kSize));
}

void Pool::start_workers(const ThreadGroup& thread_group, int share, int callers_range) {
  Part& part = parts_[share];
  Node& node = node_of(thread_group.shares[share]);
  for (int index = 0; index < part.teams(); ++index) {
    const int first_seat = index * Team::kSize;
    Table& table = *(*part.tables)[index];
    table.share = share;
    table.needed = part.members_of_team(index, callers_range);
    for (uint32_t left; (left = table.needed & ~table.pinned);) {
      const int member = __builtin_ctz(left);
      table.team.spawn(member);
      table.team.confine(member,
                         topology_.cpus(thread_group.shares[share].node, node.seat_of_core, first_seat + member));
      table.pinned |= 1 << member;
    }
  }
}

void Pool::run_parts(const ThreadGroup& thread_group, Seat caller, const void* function, Call call) {
  int most_tasks = 0;
  for (int share = 0; share < int(parts_.size()); ++share) {
    Part& part = parts_[share];
    part.seats = thread_group.shares[share].threads;
    part.working = limit_.working_threads(thread_group, share);
    part.ranges = std::min(part.working, part.tasks);
    part.first_thread = thread_group.shares[share].first_thread;
    add_tables(thread_group.shares[share], part);
    most_tasks = std::max(most_tasks, part.tasks);
  }
  function_ = function;
  call_ = call;
  fits_openmp(thread_group) ? run_on_openmp() : run_on_workers(thread_group, caller);

  first_number_ += most_tasks + 1;
  if (failed_) {
    failed_ = false;
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

// vLLM leaves one core out of its threads, for its other processes.
bool Pool::fits_openmp(const ThreadGroup& thread_group) const {
  if (!openmp_.parallel || parts_.size() > 1 || parts_[0].ranges < 2) return false;
  return openmp_.max_threads() >= std::max(thread_group.threads - 1, 2);
}

// The team keeps its size, since a change would end or start threads. A range with no thread is taken by the others.
void Pool::run_on_openmp() {
  const auto work = [](void* data) {
    Pool& pool = *static_cast<Pool*>(data);
    const int range = pool.openmp_.thread_number();
    if (range < pool.parts_[0].ranges) pool.take_tasks(0, range, range);
  };
  openmp_.parallel(work, this, 0, 0);
}

void Pool::run_on_workers(const ThreadGroup& thread_group, Seat caller) {
  const int shares = parts_.size();
  const int callers_range = parts_[caller.share].range_of_caller(caller.index);
  int teams = 0;
  for (int share = 0; share < shares; ++share) {
    start_workers(thread_group, share, share == caller.share ? callers_range : kNoRange);
    teams += parts_[share].teams();
  }
  const auto each_table = [&](auto action) {
    for (const Part& part : parts_) {
      for (int index = 0; index < part.teams(); ++index) action(*(*part.tables)[index]);
    }
  };
  // Waking takes longer the more teams there are, so they stay up longer. With too few cores, waiting only hinders.
  const bool crowded = thread_group.threads > topology_.cores();
  const Microseconds busy_time = crowded ? Microseconds{0} : kSpinTime;
  awake_time_ = busy_time * ((thread_group.threads + Team::kSize - 1) / Team::kSize);

  each_table([&](Table& table) {
    if (table.needed) table.team.invite(table.needed, teams == 1 && !crowded);
  });
  const int thread = parts_[caller.share].first_thread + callers_range;
  take_tasks(caller.share, callers_range, thread);
  for (int share = 0; share < shares; ++share) {
    if (!wait_until([&] { return drained(parts_[share]); }, busy_time, kPatience)) take_tasks(share, 0, thread);
  }
  each_table([](Table& table) { table.team.withdraw_invitations(); });
  each_table([&](Table& table) { wait_until([&] { return !table.team.working(); }, busy_time, Microseconds::max()); });
}

bool Pool::drained(const Part& part) const {
  return std::all_of(part.tables->begin(), part.tables->begin() + part.tables_of_ranges(),
                     [&](const auto& table) { return table->drained.number == first_number_; });
}

void Pool::take_tasks(int share, int first_range, int thread) noexcept {
  const DefaultFloatMode mode;
  const Part& part = parts_[share];
  const int tables = part.tables_of_ranges();
  for (int offset = 0; offset < tables; ++offset) {
    const int index = (first_range / Team::kSize + offset) % tables;
    const int size = std::min(Team::kSize, part.ranges - index * Team::kSize);
    std::atomic<uint64_t>& drained = (*part.tables)[index]->drained.number;
    // Looking first leaves a line shared among all who pass by.
    for (int member = 0; member < size && drained != first_number_; ++member) {
      take_range(share, index * Team::kSize + (first_range % Team::kSize + member) % size, thread);
    }
    if (drained != first_number_) drained = first_number_;
  }
}

void Pool::take_range(int share, int range, int thread) {
  const Part& part = parts_[share];
  const auto start_of = [&](int64_t index) { return first_number_ + part.tasks * index / part.ranges; };
  const uint64_t start = start_of(range);
  const uint64_t end = start_of(range + 1);
  std::atomic<uint64_t>& next = (*part.tables)[range / Team::kSize]->next[range % Team::kSize].number;
  for (uint64_t seen = next; seen < end;) {
    const uint64_t number = std::max(seen, start);
    if (!next.compare_exchange_weak(seen, number + 1)) continue;
    try {
      if (!failed_) call_(function_, share, number - first_number_, thread);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
    seen = next;
  }
}

}  // namespace moe
