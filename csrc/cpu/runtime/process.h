// The state that all layers of a process share.
#pragma once

#include <memory>
#include <mutex>
#include <stdexcept>
#include <unordered_map>

#include "cpu/experts/forward.h"
#include "cpu/linear/linear.h"

namespace moe {

// Returns a random handle. A saved program holds its handles, and counted ones would name other layers in the process
// that loads it.
int64_t new_handle();

// Owns layers of one kind, and finds them by their handles.
template <class Kind>
class Handles {
 public:
  explicit Handles(const char* error_if_unknown) : error_if_unknown_(error_if_unknown) {}

  int64_t add(std::unique_ptr<Kind> layer) {
    const int64_t handle = new_handle();
    layers_.emplace(handle, std::move(layer));
    return handle;
  }

  const Kind& at(int64_t handle) const {
    const auto found = layers_.find(handle);
    if (found == layers_.end()) throw std::runtime_error(error_if_unknown_);
    return *found->second;
  }

  void remove(int64_t handle) { layers_.erase(handle); }

 private:
  const char* error_if_unknown_;
  std::unordered_map<int64_t, std::unique_ptr<Kind>> layers_;
};

// Exclusive access to what a process has one of: the pool, the workspace and the tables of layers.
class Process {
 public:
  Process();

  Pool& pool();
  Workspace& workspace();
  Handles<Layer>& experts();
  Handles<Linear>& linears();

 private:
  struct State;
  static State& state();

  std::lock_guard<std::mutex> lock_;
};

}  // namespace moe
