#include "vulkan/runtime/pass.h"

#include <algorithm>
#include <bit>

namespace moe::vulkan {
namespace {

constexpr size_t kMaxRoutes = 16384;  // well below the 65,535 workgroups that every device allows

uint32_t steps_of(uint32_t columns) { return ceil_div<uint32_t>(columns, kStepColumns); }
uint32_t vectors_of(uint32_t columns) { return steps_of(columns) * kStepColumns / 4; }

// The first route of each token, and the end of its routes.
std::vector<Vector> tokens_of(std::span<const Route> routes) {
  std::vector<Vector> tokens;
  for (uint32_t route = 0; route < routes.size(); ++route) {
    if (route == 0 || routes[route].token != routes[route - 1].token) tokens.push_back({route, route});
    ++tokens.back().y;
  }
  return tokens;
}

// An expert's address, where its routes start in `sorted`, and their number. One expert's groups are adjacent, so that
// the later ones find its strip in cache.
std::vector<Vector> groups_of(std::span<const Route> routes, std::span<const Vector> sorted, uint32_t limit) {
  std::vector<Vector> groups;
  for (uint32_t index = 0; index < sorted.size(); ++index) {
    const uint64_t expert = routes[sorted[index].x].expert;
    if (index == 0 || groups.back().w == limit || expert != routes[sorted[index - 1].x].expert) {
      groups.push_back({uint32_t(expert), uint32_t(expert >> 32), index, 0});
    }
    ++groups.back().w;
  }
  return groups;
}

}  // namespace

// A route takes at most a row of each buffer, and an entry in each table.
size_t Sizes::pass_routes() const {
  const size_t route_bytes = (vectors_of(std::max(width, intermediate)) + 3) * sizeof(Vector);
  return std::min((buffer_bytes - sizeof(JobHeader)) / route_bytes, kMaxRoutes);
}

std::vector<std::span<const Route>> cut_into_passes(std::span<const Route> routes, const Sizes& sizes) {
  std::vector<std::span<const Route>> passes;
  const size_t limit = sizes.pass_routes();
  while (!routes.empty()) {
    size_t count = std::min(routes.size(), limit);
    if (count < routes.size() && routes[count].token != routes[0].token) {
      while (routes[count - 1].token == routes[count].token) --count;
    }
    passes.push_back(routes.first(count));
    routes = routes.subspan(count);
  }
  return passes;
}

int write_job(std::span<const Route> routes, const Matrix& x, const Sizes& sizes, uint8_t* job) {
  const std::vector<Vector> tokens = tokens_of(routes);
  std::vector<Vector> sorted;  // a route's place in the caller's order, its row of the job's inputs, its weight
  for (uint32_t row = 0; row < tokens.size(); ++row) {
    for (uint32_t route = tokens[row].x; route < tokens[row].y; ++route)
      sorted.push_back({route, row, std::bit_cast<uint32_t>(routes[route].weight)});
  }
  std::ranges::stable_sort(sorted, {}, [&](const Vector& entry) { return routes[entry.x].expert; });
  // A group costs the arithmetic of a full one, which pays only if they are not nearly empty.
  std::vector<Vector> groups = groups_of(routes, sorted, kGroupRoutes[1]);
  const int variant = routes.size() >= 3 * groups.size();
  if (variant == 0) groups = groups_of(routes, sorted, kGroupRoutes[0]);

  // The memory may be write-combined, so it is written in order and never read.
  uint8_t* const tables = job + sizeof(JobHeader);
  uint8_t* end = tables;
  const auto append = [&](const std::vector<Vector>& table) {
    const uint32_t start = (end - tables) / sizeof(Vector);
    end = static_cast<uint8_t*>(mempcpy(end, table.data(), table.size() * sizeof(Vector)));
    return start;
  };
  JobHeader header{.groups = append(groups), .routes = append(sorted), .tokens = append(tokens)};
  header.x = (end - job) / sizeof(Vector);
  const size_t used = sizes.width * sizeof(float);
  const size_t row_bytes = vectors_of(sizes.width) * sizeof(Vector);
  for (const Vector& token : tokens) {
    std::memset(mempcpy(end, x.at(routes[token.x].token), used), 0, row_bytes - used);
    end += row_bytes;
  }
  header.size = (end - job) / sizeof(Vector);

  const uint32_t route_count = routes.size();
  const uint32_t group_count = groups.size();
  const uint32_t token_count = tokens.size();
  const uint32_t widest = vectors_of(std::max(sizes.width, sizes.intermediate));
  header.grids[kReceiving] = {ceil_div(header.size, kThreads), 1, 1};
  header.grids[kPoisoning] = {ceil_div(route_count * widest, kThreads), 1, 1};
  header.grids[kGateOrUp] = {group_count, steps_of(sizes.intermediate), 1};
  header.grids[kActivating] = {ceil_div(vectors_of(sizes.intermediate), kThreads), route_count, 1};
  header.grids[kDownward] = {group_count, steps_of(sizes.width), 1};
  header.grids[kSumming] = {ceil_div(vectors_of(sizes.width), kThreads), token_count, 1};
  store(job, header);
  return variant;
}

void add_results(std::span<const Route> routes, const Sizes& sizes, const float* results, float* out) {
  for (const Vector& token : tokens_of(routes)) {
    float* row = out + routes[token.x].token * sizes.width;
    for (uint32_t column = 0; column < sizes.width; ++column) row[column] += results[column];
    results += 4 * vectors_of(sizes.width);
  }
}

}  // namespace moe::vulkan
