// Describes the cores and NUMA nodes, and divides a job's threads among them.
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
  static constexpr int kAnySeat = -1;

  struct Place {
    int node, seat;
  };

  Topology() = default;
  // A CPU that is not to be used has the core -1. The cores of a node are consecutive.
  Topology(std::vector<int> core_of_cpu, std::vector<int> node_of_core);

  int cores() const { return node_of_core_.size(); }
  // Returns a group of that many threads, divided among the nodes as the cores are divided.
  ThreadGroup thread_group(int threads) const;
  // Returns where the calling thread is running, with kAnySeat if that is not on one of the cores.
  Place here() const;
  std::vector<int> cpus(Place place) const;

 private:
  Place place_of(int cpu) const;

  std::vector<int> core_of_cpu_, node_of_core_, seat_of_core_;
};

}  // namespace moe
