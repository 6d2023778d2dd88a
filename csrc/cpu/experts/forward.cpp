// A layer's forward pass. A batch is cut into passes, whose experts are all in RAM or else arrive in waves.
#include "cpu/experts/forward.h"

#include <chrono>

#include "cpu/experts/pass.h"

namespace moe {
namespace {

constexpr int kMaxRoutes = 16384;  // in one pass, which bounds the scratch

int64_t tokens_per_pass(const Batch& batch) { return std::max(kMaxRoutes / std::max(batch.top_k, 1), 1); }

void route(const Layer& layer, const Batch& part, Routing& routing) {
  routing.build(part.ids, part.tokens, part.top_k, layer.spec().experts.slots);
  Work& work = layer.work();
  work.routes += routing.sorted.size();
  work.inactive_routes += routing.place_of.size() - routing.sorted.size();
  work.bytes += layer.spec().experts.expert_bytes() * routing.experts_used;
}

// Returns the nanoseconds that they waited for the disk.
int64_t run_together(const Layer& layer, ExpertCache& cache, Pool& pool, Workspace& workspace) {
  const std::vector<Batch>& parts = workspace.parts;
  if (workspace.passes.size() < parts.size()) workspace.passes.resize(parts.size());
  workspace.routes.assign(layer.spec().experts.slots, 0);
  int64_t tokens = 0;
  for (size_t index = 0; index < parts.size(); ++index) {
    Routing& routing = workspace.passes[index].routing;
    route(layer, parts[index], routing);
    for (const Routing::Group& group : routing.groups) workspace.routes[group.expert] += group.count;
    tokens += routing.tokens.size();
  }
  try {
    if (cache.begin(workspace.routes, tokens)) {
      for (size_t index = 0; index < parts.size(); ++index) {
        std::swap(workspace.passes[0].routing, workspace.passes[index].routing);  // so that all use the first's scratch
        Pass(layer, parts[index], workspace.passes[0], pool, false).run();
      }
    } else {
      std::deque<Pass> passes;
      for (const Batch& part : parts)
        passes.emplace_back(layer, part, workspace.passes[passes.size()], pool, true).begin();
      for (std::span<const int> wave; !(wave = cache.next_wave()).empty();) {
        for (Pass& pass : passes) pass.run_wave(wave);
      }
      for (const Pass& pass : passes) pass.finish();
    }
  } catch (...) {
    cache.end();
    throw;
  }
  return cache.end();
}

int64_t run_from_cache(const Layer& layer, ExpertCache& cache, const Batch& batch, Pool& pool, Workspace& workspace) {
  const size_t bytes_per_token = sizeof(float) * layer.width() * layer.terms(kDown) * batch.top_k;
  int64_t waited = 0;
  size_t bytes = 0;
  const auto flush = [&] {
    if (!workspace.parts.empty()) waited += run_together(layer, cache, pool, workspace);
    workspace.parts.clear();
    bytes = 0;
  };
  workspace.parts.clear();
  batch.in_parts(tokens_per_pass(batch), layer.width(), [&](const Batch& part) {
    if (bytes + part.tokens * bytes_per_token > kMostBytesOfRows) flush();
    workspace.parts.push_back(part);
    bytes += part.tokens * bytes_per_token;
  });
  flush();
  return waited;
}

}  // namespace

void forward(const Layer& layer, const Batch& batch, Pool& pool, Workspace& workspace) {
  const auto start = std::chrono::steady_clock::now();
  const ThreadGroup& thread_group = layer.division().thread_group();
  const LayerCall call(pool, thread_group, batch.tokens, layer.spec().idle_while_decoding);
  const int64_t bytes_before = layer.work().bytes;
  int64_t waited = 0;
  if (ExpertCache* cache = layer.spec().experts.cache) {
    waited = run_from_cache(layer, *cache, batch, pool, workspace);
  } else {
    batch.in_parts(tokens_per_pass(batch), layer.width(), [&](const Batch& part) {
      route(layer, part, workspace.passes[0].routing);
      Pass(layer, part, workspace.passes[0], pool, false).run();
    });
  }
  // Even after a batch with no route here, since the next may have one.
  if (batch.awake_microseconds) pool.stay_awake(thread_group, Microseconds(batch.awake_microseconds));
  const int64_t nanoseconds = std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count() - waited;
  layer.work().nanoseconds += nanoseconds;
  const int64_t bytes = layer.work().bytes - bytes_before;
  call.note(bytes, waited);
  if (bytes > 0 && batch.tokens <= kReproducibleTokens) layer.read_ahead().note(bytes, nanoseconds);
}

}  // namespace moe
