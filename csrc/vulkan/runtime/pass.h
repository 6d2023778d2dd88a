// Divides a batch into passes, and writes the job of each.
//
// A pass is one submission, of as many routes as the buffers hold. The host sorts them, and writes a job: a header,
// three tables and the inputs. The job also has the size of each dispatch, so recorded commands suit every batch.
#pragma once

#include <span>
#include <vector>

#include "common/packed_experts.h"

namespace moe::vulkan {

inline constexpr uint32_t kThreads = 128;
// Routes that share a decoded weight, in each variant of multiply.comp.
inline constexpr uint32_t kGroupRoutes[] = {1, 8};

// The dispatches of a pass whose sizes a job holds.
enum Grid { kReceiving, kPoisoning, kGateOrUp, kActivating, kDownward, kSumming, kGrids };

// GLSL's uvec4.
struct Vector {
  uint32_t x, y, z, w;
};

// The start of a job. Mirrored in shaders/pass.glsl.
struct JobHeader {
  Vector grids[kGrids];
  uint32_t size, groups, routes, tokens, x, unused[3];
};

// A route that runs on the device.
struct Route {
  int64_t token;
  uint64_t expert;  // its address on the device
  float weight;
};

// What limits a layer's passes.
struct Sizes {
  size_t buffer_bytes;
  uint32_t width, intermediate;

  // Returns the most routes in one pass.
  size_t pass_routes() const;
};

// Returns the routes of each pass. It cuts between tokens where it can, so that a token's sum does not depend on the
// others.
std::vector<std::span<const Route>> cut_into_passes(std::span<const Route> routes, const Sizes& sizes);

// Writes a pass's job, and returns the variant of multiply.comp that suits it. `x` is fp32 with adjacent columns.
int write_job(std::span<const Route> routes, const Matrix& x, const Sizes& sizes, uint8_t* job);

// Adds a row of `results` to `out` for each token.
void add_results(std::span<const Route> routes, const Sizes& sizes, const float* results, float* out);

}  // namespace moe::vulkan
