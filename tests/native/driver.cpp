// Runs one layer without torch or Python, so that it can run under an emulator or a sanitizer.
// Reads length-prefixed records from standard input, in the order below, and writes the fp32 output.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cpu/experts/forward.h"
#include "cpu/product/packing.h"

using namespace moe;

extern "C" const TierKernels tier_kernels;
extern "C" const CodecKernels codec_kernels;

// Each record has an allocation of exactly its size, so that a sanitizer sees any read beyond it.
std::vector<uint8_t> record() {
  int64_t size;
  if (std::fread(&size, sizeof size, 1, stdin) != 1) std::exit(2);
  std::vector<uint8_t> bytes(size);
  if (size && std::fread(bytes.data(), size, 1, stdin) != 1) std::exit(2);
  return bytes;
}

int number() { return load<int32_t>(record().data()); }

int main() {
  Pool pool;
  pool.set_topology({{0, 1, 2}, {0, 0, 1}});  // two uneven nodes

  const std::vector<uint8_t> codebook = record();
  const int experts = number(), tokens = number(), top_k = number(), precise = number();
  PackedSlice slices[2];
  PackedExperts packed{slices, 2, experts, {}};
  std::memcpy(packed.layouts, record().data(), sizeof packed.layouts);
  std::memcpy(slices, record().data(), sizeof slices);
  for (Layout& layout : packed.layouts) layout.codebook = codebook.data();
  const Pages banks[] = {Pages(experts * slices[0].expert_bytes), Pages(experts * slices[1].expert_bytes)};
  for (const int index : {0, 1}) slices[index].bank = banks[index].data();
  for (int expert = 0; expert < experts; ++expert) {
    for (const Role role : {kGate, kUp, kDown}) {
      const std::vector<uint8_t> data = record(), scales = record(), zero_points = record();
      const auto plane = [&](const std::vector<uint8_t>& bytes) {
        return Plane{bytes.data(), int64_t(bytes.size()) / packed.layouts[role].rows};
      };
      pack(pool, 3, packed.matrix(role), expert, codec_kernels, {plane(data), plane(scales), plane(zero_points)},
           nullptr, load<float>(record().data()));
    }
  }

  const Computation computation{{ActivationKind::kSilu, {1e30f, 0}}, precise != 0, false, true};
  const Layer layer({&tier_kernels, {&codec_kernels, &codec_kernels, &codec_kernels}, packed, computation, 3},
                    pool.topology());
  const std::vector<uint8_t> x = record(), ids = record(), weights = record();
  std::vector<uint8_t> out(x.size());
  const Batch batch{{x.data(), Dtype::kF32, layer.width(), 1},
                    {ids.data(), Dtype::kI64, top_k, 1},
                    {weights.data(), Dtype::kF32, top_k, 1},
                    out.data(),
                    tokens,
                    top_k};
  Workspace workspace;
  for (int call = 0; call < 3; ++call) forward(layer, batch, pool, workspace);
  std::fwrite(out.data(), out.size(), 1, stdout);
}
