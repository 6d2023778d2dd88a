#include "cpu/runtime/process.h"

#include <pthread.h>

#include <random>

namespace moe {

struct Process::State {
  std::mutex mutex;
  Pool* pool = new Pool;
  Workspace workspace;
  Handles<Layer> experts{
      "these experts have been freed, or belong to another process; keep their Experts object alive, and export or "
      "trace a program in the process that runs it"};
  Handles<Linear> linears{
      "this linear layer has been freed, or belongs to another process; keep its Linear object alive, and export or "
      "trace a program in the process that runs it"};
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

Handles<Layer>& Process::experts() { return state().experts; }

Handles<Linear>& Process::linears() { return state().linears; }

int64_t new_handle() {
  std::random_device source;
  return std::uniform_int_distribution<int64_t>(1)(source);
}

}  // namespace moe
