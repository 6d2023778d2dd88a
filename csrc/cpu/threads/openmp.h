// The OpenMP runtime of an engine that runs on the CPU. The pool is not linked to one, since it must be the engine's
// own.
#pragma once

namespace moe {

// GNU's entry points, which LLVM's and Intel's runtimes have too. All are null if there is no such engine.
struct OpenMp {
  void (*parallel)(void (*function)(void*), void* data, unsigned threads, unsigned flags) = nullptr;
  int (*max_threads)() = nullptr;
  int (*thread_number)() = nullptr;
};

}  // namespace moe
