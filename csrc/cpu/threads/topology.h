// Describes the cores, L3 caches and NUMA nodes, and divides a job's threads among them.
#pragma once

#include <vector>

namespace moe {

inline constexpr int kAnyNode = -1;

// The threads of a job that stay on one NUMA node. Each has a seat, which is its index within the node.
struct Share {
  int node;
  int threads;
  int first_thread;
};

// The threads of a job, with a share for each NUMA node.
struct ThreadGroup {
  std::vector<Share> shares;
  int threads;
};

// The cores that this process may fill, as moe_plugin/host/cores.py found them.
class Topology {
 public:
  static constexpr int kNone = -1;  // as a core or a seat

  Topology() = default;
  // A CPU that is not to be used has no core. The cores of a node are consecutive, and so are those of an L3 cache.
  Topology(std::vector<int> core_of_cpu, std::vector<int> node_of_core, std::vector<int> cache_of_core = {});

  int cores() const { return node_of_core_.size(); }
  int node_of(int core) const { return core == kNone ? kAnyNode : node_of_core_[core]; }
  // Returns the core that the calling thread is running on, if that is one of these.
  int core_here() const;
  // Returns a group of that many threads, divided among the nodes as the cores are divided.
  ThreadGroup thread_group(int threads) const;
  // Deals all of a node's cores out to that many seats, and returns the seat of each core. With more seats than cores,
  // no core has one.
  std::vector<int> seat_of_cores(int node, int seats) const;
  // Returns the CPUs of a seat's cores, or those of the whole node if it has none.
  std::vector<int> cpus(int node, const std::vector<int>& seat_of_core, int seat) const;

 private:
  bool is_on(int core, int node) const { return node == kAnyNode || node_of_core_[core] == node; }

  std::vector<int> core_of_cpu_, node_of_core_, cache_of_core_;
};

}  // namespace moe
