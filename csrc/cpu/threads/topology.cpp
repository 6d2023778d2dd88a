#include "cpu/threads/topology.h"

#include <sched.h>

#include <cstddef>
#include <utility>

namespace moe {

Topology::Topology(std::vector<int> core_of_cpu, std::vector<int> node_of_core)
    : core_of_cpu_(std::move(core_of_cpu)), node_of_core_(std::move(node_of_core)) {
  for (int core = 0; core < cores(); ++core) {
    seat_of_core_.push_back(core > 0 && node_of_core_[core] == node_of_core_[core - 1] ? seat_of_core_.back() + 1 : 0);
  }
}

ThreadGroup Topology::thread_group(int threads) const {
  // A single thread is the caller's, which may run anywhere.
  if (cores() == 0 || (threads == 1 && node_of_core_.front() != node_of_core_.back()))
    return {{{kAnyNode, threads, 0}}, threads};
  ThreadGroup thread_group{{}, 0};
  for (int end = 1; end <= cores(); ++end) {
    const int reached = threads * end / cores();
    if ((end < cores() && seat_of_core_[end] > 0) || reached == thread_group.threads) continue;
    thread_group.shares.push_back({node_of_core_[end - 1], reached - thread_group.threads, thread_group.threads});
    thread_group.threads = reached;
  }
  return thread_group;
}

Topology::Place Topology::place_of(int cpu) const {
  const int core = size_t(cpu) < core_of_cpu_.size() ? core_of_cpu_[cpu] : -1;
  return core < 0 ? Place{kAnyNode, kAnySeat} : Place{node_of_core_[core], seat_of_core_[core]};
}

Topology::Place Topology::here() const { return place_of(sched_getcpu()); }

std::vector<int> Topology::cpus(Place place) const {
  std::vector<int> found;
  for (int cpu = 0; cpu < int(core_of_cpu_.size()); ++cpu) {
    const auto [node, seat] = place_of(cpu);
    if (seat == kAnySeat || (place.node != kAnyNode && place.node != node)) continue;
    if (place.seat == kAnySeat || place.seat == seat) found.push_back(cpu);
  }
  return found;
}

}  // namespace moe
