// A layer of experts on the CPU.
#pragma once

#include <atomic>
#include <vector>

#include "common/packed_experts.h"
#include "cpu/product/product.h"
#include "cpu/product/read_ahead_trial.h"
#include "cpu/threads/pool.h"

namespace moe {

// What Python gives to create a layer.
struct CpuLayerSpec {
  const TierKernels* tier;
  const CodecKernels* kernels[3];  // by Role; null for the gate of ungated experts
  PackedExperts experts;           // whose slices outlast the layer
  Computation computation;
  int32_t threads;
  int32_t idle_while_decoding = 0;  // of those threads
};

// Counters of all that a layer has done. Any thread may read it at any time, so that watching never holds up a call.
struct Work {
  std::atomic<int64_t> routes, inactive_routes, bytes, nanoseconds;
};

// The threads of a layer, and the strips that each of their shares takes.
class Division {
 public:
  Division(const PackedExperts& experts, ThreadGroup thread_group);

  const ThreadGroup& thread_group() const { return thread_group_; }
  // Returns a share's strips. The role is kUp, whose strips are the gate's too, or kDown.
  const std::vector<Strip>& strips(Role role, Cut cut, int share) const { return strips_[role == kDown][cut][share]; }

 private:
  ThreadGroup thread_group_;
  std::vector<std::vector<Strip>> strips_[2][3];
};

// Packed experts, with the threads that run them. Every output is computed whole by one thread, so neither the slices
// nor the threads change any result.
class Layer {
 public:
  Layer(const CpuLayerSpec& spec, const Topology& topology);

  const CpuLayerSpec& spec() const { return spec_; }
  const Division& division() const { return division_; }
  const MatrixProduct& product(Role role) const { return products_[role]; }
  const CodecKernels* kernels(Role role) const { return product(role).kernels(); }
  const Layout& layout(Role role) const { return product(role).layout(); }
  bool gated() const { return kernels(kGate); }
  int width() const { return layout(kUp).columns; }
  int terms(Role role) const { return product(role).terms(); }
  // Returns how finely to cut a matrix, so that every thread has enough tasks. The role is kUp or kDown.
  Cut cut(Role role, int64_t tasks_per_strip, int64_t tokens) const;
  // Returns how many tasks share one strip. A strip of activations is at least a step, so with kTiles the gate's and
  // up's strips stay halves, and each of their tiles is a task.
  int parts_of_strip(Role role, Cut cut) const { return role == kUp && cut == kTiles ? 2 * (1 + gated()) : 1; }
  Work& work() const { return work_; }
  ReadAheadTrial& read_ahead() const { return read_ahead_; }  // for the one call that has the pool

 private:
  CpuLayerSpec spec_;
  MatrixProduct products_[3];  // by Role
  Division division_;
  mutable Work work_;
  mutable ReadAheadTrial read_ahead_;
};

}  // namespace moe
