// Each GPU thread is a fiber. A warp runs on until it reaches a barrier, while the others stand still, and the order of
// warps alternates. With shared memory that starts as NaN, a missing barrier therefore changes the result.
#include "threads.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#define UNINSTRUMENTED __attribute__((noipa, no_sanitize("address", "thread")))

inline namespace emulated_cuda {
namespace {

constexpr int kWarp = 32;
constexpr size_t kStackBytes = 256 << 10;

using Context = void* [5];

// Far quicker than swapcontext, which makes a system call.
UNINSTRUMENTED void jump(Context to) { __builtin_longjmp(to, 1); }
UNINSTRUMENTED void pass(Context from, Context to) {
  if (!__builtin_setjmp(from)) jump(to);
}

enum class State { kRunnable, kAtCollective, kAtBarrier, kFinished };

struct Copy {
  void* to;
  const void* from;
  int batch;
};

struct Fiber {
  Context context;
  State state;
  Collective collective;
  void* operands;
  std::vector<Copy> copies;
  int batches = 0;
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

  ~Fiber() { munmap(stack, kStackBytes); }
};

struct Scheduler {
  Context context;
  std::vector<std::unique_ptr<Fiber>> fibers;
  Fiber* running;
  const std::function<void()>* kernel;
  Place place;
  bool votes, outcome;
  unsigned blocks_run = 0;

  void stop(State state) {
    running->state = state;
    pass(running->context, context);
  }
};

thread_local Scheduler* scheduler __attribute__((tls_model("initial-exec")));

void fiber_main() {
  for (Scheduler& own = *scheduler;; (*own.kernel)()) {
    own.running->copies.clear();  // or they would land in the next block's memory
    own.stop(State::kFinished);
  }
}

UNINSTRUMENTED void start(Fiber& fiber, Context from, size_t stagger) {
  ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack = {.ss_sp = fiber.stack, .ss_flags = 0, .ss_size = kStackBytes - stagger};
  makecontext(&entry, fiber_main, 0);
  if (!__builtin_setjmp(from)) setcontext(&entry);
}

// Until all its lanes have finished or reached the barrier.
bool run_warp(Scheduler& own, int first_thread) {
  const auto* lanes = &own.fibers[first_thread];
  for (void* operands[kWarp];; lanes[0]->collective(operands)) {
    for (int lane = 0; lane < kWarp; ++lane) {
      Fiber& fiber = *(own.running = lanes[lane].get());
      own.place.thread.x = first_thread + lane;
      fiber.collective = nullptr;
      pass(own.context, fiber.context);
      operands[lane] = fiber.operands;
      if (fiber.state != lanes[0]->state || fiber.collective != lanes[0]->collective) return false;
    }
    if (lanes[0]->state != State::kAtCollective) return true;
  }
}

bool run_block(Scheduler& own, int warps) {
  const bool backwards = own.blocks_run++ % 2;
  for (;; own.outcome = own.votes) {
    own.votes = false;
    int finished = 0;
    for (int index = 0; index < warps; ++index) {
      const int first_thread = kWarp * (backwards ? warps - 1 - index : index);
      if (!run_warp(own, first_thread)) return false;
      finished += own.fibers[first_thread]->state == State::kFinished;
    }
    if (finished) return finished == warps;
  }
}

}  // namespace

const Place& this_place() { return scheduler->place; }

bool block_barrier(bool vote) {
  Scheduler& own = *scheduler;
  own.votes |= vote;
  own.stop(State::kAtBarrier);
  return own.outcome;
}

void warp_collective(Collective collective, void* operands) {
  Scheduler& own = *scheduler;
  own.running->collective = collective;
  own.running->operands = operands;
  own.stop(State::kAtCollective);
}

void begin_copy(void* to, const void* from) {
  std::memset(to, 0xff, 16);
  scheduler->running->copies.push_back({to, from, scheduler->running->batches});
}

void commit_copies() { ++scheduler->running->batches; }

void land_copies(int batches_left) {
  Fiber& own = *scheduler->running;
  std::erase_if(own.copies, [&](const Copy& copy) {
    const bool is_due = copy.batch < own.batches - batches_left;
    if (is_due) std::memcpy(copy.to, copy.from, 16);
    return is_due;
  });
}

bool run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  thread_local Scheduler own;
  scheduler = &own;
  while (own.fibers.size() < config.blockDim.x) {
    own.running = own.fibers.emplace_back(std::make_unique<Fiber>()).get();
    start(*own.running, own.context, own.fibers.size() % 64 * 448);  // or all stacks would share a few cache sets
  }
  const size_t bytes = config.dynamicSmemBytes;
  const std::unique_ptr<uint8_t[]> shared(new uint8_t[bytes]);
  own.kernel = &kernel;
  for (unsigned block = 0; block < config.gridDim.x * config.gridDim.y; ++block) {
    own.place = {{0, 0, 0}, {block % config.gridDim.x, block / config.gridDim.x, 0}, config.blockDim, shared.get()};
    std::memset(shared.get(), 0xff, bytes);
    if (!run_block(own, config.blockDim.x / kWarp)) {
      own.fibers.clear();
      return false;
    }
  }
  return true;
}

}  // namespace emulated_cuda
