// The state that all layers of a process share.
#pragma once

#include <memory>
#include <mutex>

#include "cpu/runtime/forward.h"

namespace moe {

// Exclusive access to what a process has one of: the pool, the workspace and the table of layers.
class Process {
 public:
  Process();

  Pool& pool();
  Workspace& workspace();

  int64_t add(std::unique_ptr<Layer> layer);
  Layer& layer(int64_t handle);
  void remove(int64_t handle);

 private:
  struct State;
  static State& state();

  std::lock_guard<std::mutex> lock_;
};

}  // namespace moe
