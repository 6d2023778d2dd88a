// What the runtime, which is compiled for the baseline CPU, may ask of the libraries that are compiled for a tier.
#pragma once

#include "common/activation.h"
#include "common/refinement.h"
#include "formats/layout.h"

namespace moe {

inline constexpr int kMaxInputs = 192;  // of a Product

// Rows of a checkpoint tensor, each contiguous.
struct Plane {
  const uint8_t* start;
  int64_t row_bytes;

  const uint8_t* row(int64_t index) const { return start + index * row_bytes; }
};

// A matrix as the checkpoint stores it. A plane that its format lacks is null.
struct Source {
  Plane data;
  Plane scales;
  Plane zero_points;
};

// Where an encoded row keeps its second terms, as offsets from its start. Both are zero if no step can have one.
struct Refinements {
  size_t flags;  // a byte for each step, which says whether it has a second term
  size_t terms;
};

// How a kernel with few inputs has its weights prefetched.
enum class ReadAhead : uint8_t {
  kIntoL1,
  kIntoL2,
  kByHardware,  // along one tile after another
  kSideBySide,  // by the hardware, along several tiles at once; where that does not apply, as kIntoL2
};

// Consecutive tiles times encoded inputs: out[input * out_stride + row].
struct Product {
  const Layout* layout;
  const uint8_t* tiles;
  int tile_count;
  const uint8_t* next_tiles;  // what this thread will probably read next, for prefetching
  const uint8_t* const* inputs;
  int input_count;
  Refinements refinements;
  float* out;
  int out_stride;
  uint8_t* scratch;
  bool may_round_differently;  // than it would with fewer inputs
  ReadAhead read_ahead;
};

// One codec on one tier.
struct CodecKernels {
  int step_columns;
  int encoded_step_bytes;
  int scratch_bytes;  // a multiple of 64
  bool encoding_is_lossy;
  float output_factor;  // what `multiply` leaves out
  size_t (*tile_bytes)(const Layout&);
  void (*pack_tile)(const Layout&, const Source&, int tile, uint8_t* out);
  // Writes inputs in the form that `multiply` reads. With `keep_remainder`, it leaves in `values` what that lost.
  void (*encode)(float* values, int steps, uint8_t* out, bool keep_remainder);
  // Like `encode`, but gives some steps a second term, and consumes the values. Null unless the inputs share scales.
  void (*encode_refined)(float* values, int steps, const RefinementRule&, uint8_t* encoded, uint8_t* flags,
                         uint8_t* terms);
  void (*multiply)(const Product&);
  // Writes the weights of one of a tile's rows, without the matrix's multiplier.
  void (*decode_row)(const Layout&, const uint8_t* tile, int row, float* out);
};

// Turns the output of a Product into one projected row: (sum of `terms` consecutive rows) * factor + bias.
struct Projected {
  const float* sums;
  int terms;
  int stride;
  float factor;
  const float* bias;  // or null
};

// How many patterns `read_memory` has.
inline constexpr int kReadPatterns = 6;

// A kind of product whose highest rate can be measured.
enum class Peak : int32_t { kFloats, kBytes, kBytesIntoHalfSums };

// What a tier does whatever the format. Float buffers are padded to whole tiles.
struct TierKernels {
  void (*to_floats)(const uint8_t* from, Dtype, int64_t stride, int count, float* out);
  void (*from_floats)(const float* from, int count, Dtype, uint8_t* out);
  void (*activate)(const Activation&, const Projected& gate, const Projected& up, int count, float* out);
  void (*accumulate)(const Projected&, float weight, int count, float* total);
  // Groups of 32 values into the checkpoint form of int4 or int8, with bf16 scales.
  void (*quantize)(const float* values, int groups, int bits, uint8_t* codes, uint16_t* scales);
  // The machine's limits: each returns how many bytes it read or operations it did.
  int64_t (*read_memory)(const uint8_t* from, int64_t bytes, int pattern);
  int64_t (*multiply_in_registers)(int64_t rounds, Peak);
};

}  // namespace moe
