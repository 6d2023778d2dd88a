#include "cpu/threads/topology.h"

#include <sched.h>

#include <algorithm>
#include <cstddef>
#include <utility>

namespace moe {

Topology::Topology(std::vector<int> core_of_cpu, std::vector<int> node_of_core, std::vector<int> cache_of_core)
    : core_of_cpu_(std::move(core_of_cpu)),
      node_of_core_(std::move(node_of_core)),
      cache_of_core_(std::move(cache_of_core)) {
  cache_of_core_.resize(cores());
}

int Topology::core_here() const {
  const size_t cpu = sched_getcpu();
  return cpu < core_of_cpu_.size() ? core_of_cpu_[cpu] : kNone;
}

ThreadGroup Topology::thread_group(int threads) const {
  // A single thread is the caller's, which may run anywhere.
  if (cores() == 0 || (threads == 1 && node_of_core_.front() != node_of_core_.back()))
    return {{{kAnyNode, threads, 0}}, threads};
  ThreadGroup thread_group{{}, 0};
  for (int end = 1; end <= cores(); ++end) {
    const int reached = threads * end / cores();
    const bool ends_node = end == cores() || node_of_core_[end] != node_of_core_[end - 1];
    if (!ends_node || reached == thread_group.threads) continue;
    thread_group.shares.push_back({node_of_core_[end - 1], reached - thread_group.threads, thread_group.threads});
    thread_group.threads = reached;
  }
  return thread_group;
}

// Each L3 cache gets seats in proportion to its cores, since its link to memory is narrower than the node's. Seats have
// no core in common, so two workers never meet on one. But no core is left without a seat, so the system can still move
// a worker away from the engine's threads, or from a second server that has chosen alike. A cache's cores are dealt in
// turn, so that as many seats as possible have one of a hybrid CPU's fast cores, whose numbers are consecutive.
std::vector<int> Topology::seat_of_cores(int node, int seats) const {
  std::vector<int> seat_of_core(cores(), kNone);
  std::vector<int> own;
  for (int core = 0; core < cores(); ++core) {
    if (is_on(core, node)) own.push_back(core);
  }
  const int count = own.size();
  if (seats > count) return seat_of_core;
  int dealt = 0;
  int first_seat = 0;
  for (int end = 1; end <= count; ++end) {
    const int end_seat = seats * end / count;
    const bool ends_cache = end == count || cache_of_core_[own[end]] != cache_of_core_[own[end - 1]];
    if (!ends_cache || end_seat == first_seat) continue;  // a cache that gets no seat goes with the next
    for (int index = dealt; index < end; ++index)
      seat_of_core[own[index]] = first_seat + (index - dealt) % (end_seat - first_seat);
    dealt = end;
    first_seat = end_seat;
  }
  return seat_of_core;
}

std::vector<int> Topology::cpus(int node, const std::vector<int>& seat_of_core, int seat) const {
  const bool has_cores = std::ranges::count(seat_of_core, seat) > 0;
  std::vector<int> found;
  for (int cpu = 0; cpu < int(core_of_cpu_.size()); ++cpu) {
    const int core = core_of_cpu_[cpu];
    if (core != kNone && (has_cores ? seat_of_core[core] == seat : is_on(core, node))) found.push_back(cpu);
  }
  return found;
}

}  // namespace moe
