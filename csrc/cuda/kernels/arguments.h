// The kernels' arguments and the functions that launch them. The runtime, which is plain C++, sees no more of them.
//
// Scratch has a row for each route of a pass, numbered token * top_k + slot. Only those of active routes are touched.
#pragma once

#include <cuda_runtime_api.h>

#include "common/packed_experts.h"
#include "common/refinement.h"

namespace moe::gpu {

// The most routes to one expert that a block takes.
inline constexpr int kGroupRoutes = 32;
inline constexpr int kLargeGroupRoutes = 128;

// Takes an expert's id to its slot in a bank. Only `count` slots, from `first` on, are in that bank.
struct SlotMap {
  const int32_t* slots;
  int experts, first, count;
};

// Which of the caller's routes count, and under which ids. Any pointer may be null. Kernels apply it as they read an
// id, which spares a graph several nodes a layer.
struct RouteFilter {
  const bool* is_padding;     // by row
  const int32_t* real_rows;   // one number: the rows from there on are padding
  const int32_t* expert_map;  // from the model's ids to the layer's, or to -1
  int32_t mapped_experts;
  int32_t rows_before;  // those of the batch that are in earlier parts
};

// The tokens of a pass: rows of the caller's tensors, listed or consecutive.
struct Routes {
  Matrix ids, weights;
  int top_k;
  RouteFilter filter;
  SlotMap map;
  const int32_t* listed_rows;
  int first_row, tokens;
};

// 32 inputs as signed bytes.
struct alignas(16) ByteStep {
  // The scale's lowest two bits are clear, so `bias`, which is its product with -kRounder, is exact.
  struct Whole {
    float scale, bias, scaled_sum;
    int32_t sum;
  };
  struct Halves {
    float scales[2];
    int32_t sums[2];
  };

  uint32_t quads[8];
  union {
    Whole whole;
    Halves halves;
  };
};

// 32 inputs in bf16. Word 4 * m + t has pair 4 * t + m, so that `load_matrices` gives lane t columns 8 * t onwards.
struct alignas(16) PairStep {
  uint32_t pairs[kStepColumns / 2];
};

inline constexpr int kFloatStepBytes = kStepColumns * sizeof(float);

// The form in which a codec takes its inputs. As bytes, they have a scale wherever its weights have one.
enum class Encoding : int32_t { kFloats, kBytesBy32, kBytesBy16, kPairs };

// A projection's encoded inputs, as rows of steps. A step is 32 floats, a PairStep for each term, or two ByteSteps.
// A second term has what rounding the first lost. As bytes, it has zeros for scales and sums unless the layer is
// precise or the step needs refining.
struct Inputs {
  uint8_t* start;
  int steps;
  bool is_precise;
  Encoding encoding;
  RefinementRule rule;  // if they are the layer's own inputs

  constexpr int terms() const { return is_precise ? 2 : 1; }  // of floats
  constexpr int step_bytes() const {
    if (encoding == Encoding::kFloats) return kFloatStepBytes;
    return encoding == Encoding::kPairs ? terms() * sizeof(PairStep) : 2 * sizeof(ByteStep);
  }
  constexpr int row_bytes() const { return steps * step_bytes(); }
  constexpr uint8_t* row(int64_t index) const { return start + index * row_bytes(); }
};

// Where 32 rows lie among an expert's bytes, which are those of its slices one after another.
struct StripOffsets {
  size_t tiles, bias, multiplier;
};

// One matrix of an expert (gate, up or down), as a kernel finds it in any slot.
struct Projection {
  Layout layout;
  const StripOffsets* strips;
  size_t tile_bytes;
  int block_bytes;
  bool has_bias;
};

// Consecutive sorted routes to one slot. The groups of a slot are siblings, and consecutive too.
struct Group {
  int slot, first, count;
  int first_sibling, siblings;
};

// The active routes of a pass, sorted by slot and cut into groups.
struct Sorted {
  int32_t* routes;
  Group* groups;
  int32_t* totals;    // of groups, then of routes
  int32_t* counters;  // by slot
};

// Which projections a launch computes.
// Gate and up share a launch if they share a codec. Otherwise the gate's rows wait in `sums`.
enum class Phase { kGateAlone, kGateAndUp, kUpAfterGate, kUngated, kDown };

// The kernels that multiply. The first is for decoding and the others for prompts. The pipelined one has two shapes.
enum class Kernel { kFewTokens, kPlain, kPipelined, kPipelinedLarge };

// Returns the most routes in one group of that kernel.
constexpr int group_routes(Kernel kernel) {
  return kernel == Kernel::kPipelinedLarge ? kLargeGroupRoutes : kGroupRoutes;
}

// The argument of one launch of a kernel that multiplies.
struct Product {
  Kernel kernel;
  Phase phase;
  int first_strip, strips;  // that this launch computes
  Routes routes;
  Sorted sorted;  // unless there are few tokens
  const uint8_t* bank;
  size_t expert_bytes;
  Projection projections[2];  // the phase's own, then the gate if that shares the launch
  Inputs inputs;              // a row for each token, or for each route in Phase::kDown
  Inputs hidden;
  float* sums;  // rows of this launch's strips
  Activation activation;
  bool weight_on_input;

  constexpr int projection_count() const { return phase == Phase::kGateAndUp ? 2 : 1; }
  constexpr int most_groups() const {
    const int count = routes.tokens * routes.top_k;
    return count / group_routes(kernel) + (count < routes.map.count ? count : routes.map.count);
  }
};

struct LinearProduct;  // both are in linear/arguments.h
struct Decoding;

// What the library of one codec, for one compute capability, offers the runtime.
struct CodecKernels {
  Encoding encoding, pipelined_encoding;
  int (*block_bytes)(int columns, Dtype scale_type);
  cudaError_t (*multiply)(const Product&, cudaStream_t);
  cudaError_t (*multiply_linear)(const LinearProduct&, cudaStream_t);
  cudaError_t (*decode)(const Decoding&, cudaStream_t);
};

// What the CPU is asked to do. A captured graph keeps it among its kernels' arguments.
struct Request {
  int64_t handle;
  const char* (*forward)(int64_t, const Batch*);
  int32_t tokens, top_k;
  Dtype x_type;
  int32_t awake_microseconds;
};

// Host memory that both sides use. Ids are slots of the CPU's bank. Inputs keep their type, in rows of `width` words.
// Every access crosses the bus, and those to one word queue up, so no two threads of a kernel may read the same.
struct Exchange {
  Request* request;
  uint32_t *done, *x;
  float *weights, *out;
  int32_t* ids;
};

// Counts of a layer's routes since it was built: to each expert, then those that ran in its bank, then inactive ones.
// They are counted on the GPU, and those that change are copied to host memory, where reading takes no CUDA call.
struct RouteCounts {
  using Count = unsigned long long;
  static constexpr int kTotals = 2;

  Count *counts, *on_host;
  SlotMap resident;
};

// A swap that puts an expert that is already on the GPU in the slot of another, which returns to the CPU.
struct Admission {
  const uint8_t* from;
  uint8_t* bank;
  size_t expert_bytes;
  int32_t *device_slots, *host_slots;
  int32_t admitted, evicted, slot;
};

// A sum that adds, in this order: `earlier`, the rows of the active routes, and the CPU's share. Any may be absent.
struct Sum {
  Routes routes;
  int width;
  int first_column, columns;  // that this launch adds, and that `route_rows` has
  const float *earlier, *route_rows;
  SlotMap host_map;
  Exchange host;
  uint8_t* out;
  Dtype out_type;
  RouteCounts route_counts;  // null unless this is the last sum of its tokens
};

// Encodes the rows of `x` that have an active route.
cudaError_t encode_tokens(const Routes&, const Matrix& x, int width, const Inputs&, cudaStream_t);
cudaError_t sort_routes(const Routes&, const Sorted&, int group_routes, cudaStream_t);
// Writes the request, the routes and the rows that the CPU needs. With a width of 0, it writes no rows.
cudaError_t send_to_host(const Routes&, const Matrix& x, int width, const Request&, const Exchange&, cudaStream_t);
cudaError_t add_up(const Sum&, cudaStream_t);
cudaError_t admit(const Admission&, cudaStream_t);

}  // namespace moe::gpu
