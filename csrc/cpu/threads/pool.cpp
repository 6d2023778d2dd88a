#include "cpu/threads/pool.h"

#include <algorithm>
#include <cfenv>
#include <utility>

namespace moe {
namespace {

// How long the caller leaves another node's tasks to that node's threads.
constexpr Microseconds kPatience{1000};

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

// A bit for each member of a node's team that has one of the first `seats`, but for the vacant one.
uint32_t members_of_team(int team, int seats, int vacant_seat) {
  const int first_seat = team * Team::kSize;
  const uint32_t seated = (1 << std::clamp(seats - first_seat, 0, Team::kSize)) - 1;
  const bool has_vacant_seat = vacant_seat >= first_seat && vacant_seat < first_seat + Team::kSize;
  return has_vacant_seat ? seated & ~(1 << (vacant_seat - first_seat)) : seated;
}

}  // namespace

// A team's seats on a node, and how far their tasks have come.
struct Pool::Table {
  struct alignas(kApart) Counter {
    std::atomic<uint64_t> number{0};
  };

  Table(Pool& pool, int first_seat)
      : team(
            [this, &pool, first_seat](int member) {
              pool.take_tasks({share, first_seat + member}, pool.parts_[share].first_thread + first_seat + member);
              return pool.awake_time_;
            },
            pool.awake_until_) {}

  Counter next[Team::kSize];  // of each seat's range
  Counter drained;            // the job's first number, once all of those have run out
  int share = 0;
  uint32_t pinned = 0, unpinned = 0;  // the members known to be so
  uint32_t needed = 0;
  Team team;  // last, so that its threads end first
};

Pool::Pool() = default;
Pool::~Pool() = default;

void Pool::set_topology(Topology topology) {
  topology_ = std::move(topology);
  tables_.clear();
}

void Pool::stay_awake(const ThreadGroup& thread_group, Microseconds time) {
  if (thread_group.threads > topology_.cores()) return;
  awake_until_.store(Moment::clock::now() + time, std::memory_order_relaxed);
  const Seat caller = seat_of_caller(thread_group);
  for (const auto& [node, tables] : tables_) {
    const auto share = std::ranges::find(thread_group.shares, node, &Share::node);
    const int seats = share == thread_group.shares.end() ? 0 : share->threads;
    const int vacant_seat = share - thread_group.shares.begin() == caller.share ? caller.index : -1;
    for (size_t index = 0; index < tables.size(); ++index)
      tables[index]->team.keep_awake(members_of_team(index, seats, vacant_seat));
  }
}

// The caller is not ours to pin. So it takes the seat of the core that it is on, whose worker sits the job out.
Pool::Seat Pool::seat_of_caller(const ThreadGroup& thread_group) const {
  const auto [node, seat] = topology_.here();
  for (int share = 0; share < int(thread_group.shares.size()); ++share) {
    if (thread_group.shares[share].node == node)
      return {share, thread_group.threads == topology_.cores() ? std::max(seat, 0) : 0};
  }
  return {0, 0};
}

// Rounds in favour of the first share, so that a single task needs no other thread.
void Pool::divide(const ThreadGroup& thread_group, int tasks, int first_share) {
  parts_.assign(thread_group.shares.size(), {});
  int threads = 0, given = 0;
  for (size_t offset = 0; offset < parts_.size(); ++offset) {
    const size_t share = (first_share + offset) % parts_.size();
    threads += thread_group.shares[share].threads;
    const int end = (int64_t{tasks} * threads + thread_group.threads - 1) / thread_group.threads;
    parts_[share] = {.tasks = end - given, .first_task = given};
    given = end;
  }
}

void Pool::start_workers(const ThreadGroup& thread_group, int share, int vacant_seat) {
  Part& part = parts_[share];
  const int node = thread_group.shares[share].node;
  const bool pin = thread_group.threads == topology_.cores();
  part.tables = &tables_[node];
  for (int index = 0; index < part.teams(); ++index) {
    const int first_seat = index * Team::kSize;
    if (index == int(part.tables->size())) part.tables->push_back(std::make_unique<Table>(*this, first_seat));
    Table& table = *(*part.tables)[index];
    table.share = share;
    table.needed = members_of_team(index, part.seats, vacant_seat);
    uint32_t &placed = pin ? table.pinned : table.unpinned, &otherwise = pin ? table.unpinned : table.pinned;
    // Unpinning matters too, since a thread inherits its creator's mask.
    for (uint32_t left; (left = table.needed & ~placed);) {
      const int member = __builtin_ctz(left);
      table.team.spawn(member);
      table.team.confine(member, topology_.cpus({node, pin ? first_seat + member : Topology::kAnySeat}));
      placed |= 1 << member;
      otherwise &= ~(1 << member);
    }
  }
}

void Pool::run_parts(const ThreadGroup& thread_group, Seat caller, const void* function, Call call) {
  const int shares = parts_.size();
  int teams = 0, most_tasks = 0;
  for (int share = 0; share < shares; ++share) {
    Part& part = parts_[share];
    part.seats = std::min(thread_group.shares[share].threads, part.tasks);
    part.first_thread = thread_group.shares[share].first_thread;
    if (share == caller.share) caller.index = std::min(caller.index, std::max(part.seats - 1, 0));
    start_workers(thread_group, share, share == caller.share ? caller.index : -1);
    teams += part.teams();
    most_tasks = std::max(most_tasks, part.tasks);
  }
  const auto each_table = [&](auto action) {
    for (const Part& part : parts_) {
      for (int index = 0; index < part.teams(); ++index) action(*(*part.tables)[index]);
    }
  };
  function_ = function;
  call_ = call;
  // Waking takes longer the more teams there are, so they stay up longer. With too few cores, waiting only hinders.
  const bool crowded = thread_group.threads > topology_.cores();
  const Microseconds busy_time = crowded ? Microseconds{0} : kSpinTime;
  awake_time_ = busy_time * ((thread_group.threads + Team::kSize - 1) / Team::kSize);

  each_table([&](Table& table) {
    if (table.needed) table.team.invite(table.needed, teams == 1 && !crowded);
  });
  const int thread = parts_[caller.share].first_thread + caller.index;
  take_tasks(caller, thread);
  for (int share = 0; share < shares; ++share) {
    if (!wait_until([&] { return drained(parts_[share]); }, busy_time, kPatience)) take_tasks({share, 0}, thread);
  }
  each_table([](Table& table) { table.team.withdraw_invitations(); });
  each_table([&](Table& table) { wait_until([&] { return !table.team.working(); }, busy_time, Microseconds::max()); });

  first_number_ += most_tasks + 1;
  if (failed_) {
    failed_ = false;
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

bool Pool::drained(const Part& part) const {
  return std::all_of(part.tables->begin(), part.tables->begin() + part.teams(),
                     [&](const auto& table) { return table->drained.number == first_number_; });
}

void Pool::take_tasks(Seat seat, int thread) noexcept {
  const DefaultFloatMode mode;
  const Part& part = parts_[seat.share];
  for (int offset = 0; offset < part.teams(); ++offset) {
    const int index = (seat.index / Team::kSize + offset) % part.teams(), first_seat = index * Team::kSize;
    const int size = std::min(Team::kSize, part.seats - first_seat);
    std::atomic<uint64_t>& drained = (*part.tables)[index]->drained.number;
    // Looking first leaves a line shared among all who pass by.
    for (int member = 0; member < size && drained != first_number_; ++member) {
      take_range(seat.share, first_seat + (seat.index % Team::kSize + member) % size, thread);
    }
    if (drained != first_number_) drained = first_number_;
  }
}

void Pool::take_range(int share, int seat, int thread) {
  const Part& part = parts_[share];
  const auto start_of = [&](int64_t index) { return first_number_ + part.tasks * index / part.seats; };
  const uint64_t start = start_of(seat), end = start_of(seat + 1);
  std::atomic<uint64_t>& next = (*part.tables)[seat / Team::kSize]->next[seat % Team::kSize].number;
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
