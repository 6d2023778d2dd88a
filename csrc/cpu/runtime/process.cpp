#include "cpu/runtime/process.h"

#include <pthread.h>

#include <random>
#include <stdexcept>
#include <unordered_map>

namespace moe {

struct Process::State {
  std::mutex mutex;
  Pool* pool = new Pool;
  Workspace workspace;
  std::unordered_map<int64_t, std::unique_ptr<Layer>> layers;
};

// Never destroyed: another thread may still be inside a call when the process exits.
Process::State& Process::state() {
  static State* const instance = [] {
    const auto in_child = [] {
      // The workers did not come along, so their pool can be neither used nor joined.
      Pool* orphan = state().pool;
      state().pool = new Pool;
      state().pool->set_topology(orphan->topology());
      state().mutex.unlock();
    };
    pthread_atfork([] { state().mutex.lock(); }, [] { state().mutex.unlock(); }, in_child);
    return new State;
  }();
  return *instance;
}

Process::Process() : lock_(state().mutex) {}

Pool& Process::pool() { return *state().pool; }

Workspace& Process::workspace() { return state().workspace; }

int64_t Process::add(std::unique_ptr<Layer> layer) {
  // A saved program holds its handles. Counted ones would name other layers in the process that loads it.
  std::random_device source;
  const int64_t handle = std::uniform_int_distribution<int64_t>(1)(source);
  state().layers.emplace(handle, std::move(layer));
  return handle;
}

Layer& Process::layer(int64_t handle) {
  const auto found = state().layers.find(handle);
  if (found == state().layers.end())
    throw std::runtime_error(
        "these experts have been freed, or belong to another process; keep their Experts object alive, and export or "
        "trace a program in the process that runs it");
  return *found->second;
}

void Process::remove(int64_t handle) { state().layers.erase(handle); }

}  // namespace moe
