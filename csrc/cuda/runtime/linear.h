// Launches a linear layer's kernels. The caller owns all memory, so nothing here has any state, allocates or waits.
#pragma once

#include <algorithm>
#include <span>

#include "cuda/kernels/linear/arguments.h"
#include "cuda/runtime/memory/resources.h"

namespace moe::gpu {

// A section, with offsets that count from the start of the layer's bytes.
struct SectionSpec {
  const CodecKernels* kernels;
  Layout layout;
  size_t tile_bytes, tiles_offset, places_offset, codebook_offset;
  const void* places_on_host;
  int tiles;
};

// All of a linear layer but the address of its bytes.
struct CudaLinearSpec {
  const SectionSpec* sections;
  int section_count, device, outputs;
  bool precise;
};

// A linear layer, for the length of one call.
class Linear {
 public:
  Linear(const CudaLinearSpec& spec, const uint8_t* bytes, cudaStream_t stream)
      : spec_(spec), sections_(spec.sections, spec.section_count), bytes_(bytes), stream_(stream) {}

  // Returns the scratch that `multiply` needs for each of `encoded_rows`.
  size_t scratch_row_bytes() const {
    const LinearInputs all = inputs_of({}, 0, nullptr);
    size_t bytes = 0;
    for (const Inputs& inputs : std::span(all.forms, all.count)) bytes += inputs.row_bytes();
    return bytes;
  }

  void multiply(const Matrix& x, int tokens, const float* bias, uint8_t* scratch, uint8_t* out) const {
    const LinearInputs all = inputs_of(x, tokens, scratch);
    check(encode_linear(all, stream_), "encoding tokens");
    for (const SectionSpec& spec : sections_) {
      const Inputs& inputs = *std::ranges::find(all.forms, spec.kernels->encoding, &Inputs::encoding);
      for (int first = 0; first < spec.tiles; first += LinearProduct::kMostTiles) {
        Section part = section_of(spec);
        part.start = part.tile(first);
        part.places += first;
        part.tiles = std::min(spec.tiles - first, LinearProduct::kMostTiles);
        const LinearProduct product{part, inputs, bias, out, x.type, tokens, spec_.outputs};
        check(spec.kernels->multiply_linear(product, stream_), "starting a linear layer's kernel");
      }
    }
  }

  // Decodes the weights of `count` outputs, from `first` on.
  void decode_slab(int first, int count, uint8_t* out, Dtype type) const {
    for (const SectionSpec& spec : sections_) {
      const std::span places(static_cast<const TilePlace*>(spec.places_on_host), spec.tiles);
      const auto begin = std::ranges::partition_point(
          places, [&](const TilePlace& place) { return place.first_output + place.rows <= first; });
      const auto end = std::ranges::partition_point(
          places, [&](const TilePlace& place) { return place.first_output < first + count; });
      if (begin == end) continue;
      decode(spec, {section_of(spec), {}, int(begin - places.begin()), int(end - begin), first, count, out, type});
    }
  }

  void decode_rows(const Matrix& ids, int count, uint8_t* out, Dtype type) const {
    for (const SectionSpec& spec : sections_) decode(spec, {section_of(spec), ids, 0, 0, 0, count, out, type});
  }

 private:
  LinearInputs inputs_of(const Matrix& x, int tokens, uint8_t* scratch) const {
    LinearInputs all{x, tokens, sections_[0].layout.columns, 0, {}};
    for (const SectionSpec& spec : sections_) {
      const Encoding encoding = spec.kernels->encoding;
      if (std::ranges::count(std::span(all.forms, all.count), encoding, &Inputs::encoding)) continue;
      Inputs& inputs = all.forms[all.count++];
      inputs = {scratch, ceil_div(all.width, kStepColumns), spec_.precise, encoding, rule_for_inputs(Activation{})};
      scratch = inputs.row(encoded_rows(tokens));
    }
    return all;
  }

  Section section_of(const SectionSpec& spec) const {
    Layout layout = spec.layout;
    layout.codebook = bytes_ + spec.codebook_offset;
    return {.layout = layout,
            .start = bytes_ + spec.tiles_offset,
            .places = reinterpret_cast<const TilePlace*>(bytes_ + spec.places_offset),
            .tile_bytes = spec.tile_bytes,
            .block_bytes = kTileRows * spec.kernels->block_bytes(layout.block_columns, layout.scale_type),
            .tiles = spec.tiles};
  }

  void decode(const SectionSpec& spec, const Decoding& decoding) const {
    check(spec.kernels->decode(decoding, stream_), "decoding a linear layer's weights");
  }

  const CudaLinearSpec& spec_;
  const std::span<const SectionSpec> sections_;
  const uint8_t* const bytes_;
  const cudaStream_t stream_;
};

}  // namespace moe::gpu
