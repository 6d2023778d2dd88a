#pragma once

#include <atomic>
#include <vector>

#include "common/packed_experts.h"
#include "cpu/kernel_tables.h"
#include "cpu/runtime/read_ahead_trial.h"
#include "cpu/threads/pool.h"

namespace moe {

inline constexpr int kStripRows = 64;  // four tiles: the most output rows of a task

struct CpuLayerSpec {
  const TierKernels* tier;
  const CodecKernels* kernels[3];  // by Role; null for the gate of ungated experts
  PackedExperts experts;           // whose slices outlast the layer
  Computation computation;
  int32_t threads;
  int32_t idle_while_decoding = 0;  // of those threads
};

// All that a layer has done. Any thread may read it at any time, so that watching never holds up a call.
struct Work {
  std::atomic<int64_t> routes, inactive_routes, bytes, nanoseconds;
};

// Consecutive rows of one slice.
struct Strip {
  const PackedSlice& slice;
  int first_row, rows;

  int stride() const { return round_up(rows, kTileRows); }
};

// How finely a projection's rows are cut. A strip of activations is at least a step, so with kTiles the gate's and up's
// strips stay halves, and each of their tiles is a task.
enum Cut { kWhole, kHalves, kTiles };

// Divides a projection's rows among the shares of a crew as its threads are divided, in strips of up to `strip_rows`.
// Slices are divided as the cores are, so a share's rows lie on its own node, or nearly all do.
std::vector<std::vector<Strip>> strips_by_share(const PackedExperts& experts, Role role, const Crew& crew,
                                                int strip_rows);

// The threads of a call, and the strips that each of their shares takes.
class Division {
 public:
  Division(const PackedExperts& experts, Crew crew);

  const Crew& crew() const { return crew_; }
  // For kUp, whose rows are the gate's too, or for kDown.
  const std::vector<Strip>& strips(Role role, Cut cut, int share) const { return strips_[role == kDown][cut][share]; }

 private:
  Crew crew_;
  std::vector<std::vector<Strip>> strips_[2][3];
};

// Packed experts, with the threads that run them. Every output is computed whole by one thread, so neither the slices
// nor the threads change any result.
class Layer {
 public:
  Layer(const CpuLayerSpec& spec, const Topology& topology);

  const CpuLayerSpec& spec() const { return spec_; }
  const Division& division(int64_t tokens) const { return tokens <= kReproducibleTokens ? decoding_ : prompts_; }
  const CodecKernels* kernels(Role role) const { return spec_.kernels[role]; }
  const Layout& layout(Role role) const { return spec_.experts.layouts[role]; }
  bool gated() const { return kernels(kGate); }
  int width() const { return layout(kUp).columns; }
  // Encodings of each input, every one of what those before it lost.
  int terms(Role role) const { return spec_.computation.precise && kernels(role)->encoding_is_lossy ? 2 : 1; }
  // These two are for kUp, whose rows are the gate's too, and for kDown.
  Cut cut(Role role, int64_t tasks_per_strip, int64_t tokens) const;
  int parts_of_strip(Role role, Cut cut) const { return role == kUp && cut == kTiles ? 2 * (1 + gated()) : 1; }
  Work& work() const { return work_; }
  ReadAheadTrial& read_ahead() const { return read_ahead_; }  // for the one call that has the pool

 private:
  CpuLayerSpec spec_;
  Division decoding_, prompts_;
  mutable Work work_;
  mutable ReadAheadTrial read_ahead_;
};

}  // namespace moe
