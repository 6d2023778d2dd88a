// All of the store's native side that Python calls.
#include "common/c_api.h"

#include <algorithm>
#include <stdexcept>

#include "storage/checksum.h"
#include "storage/pager.h"

namespace moe::storage {
namespace {

template <class Function>
const char* locked(Pager* pager, Function function) noexcept {
  return error_of([&] {
    const std::lock_guard lock(pager->mutex);
    function();
  });
}

}  // namespace

MOE_STRUCT(Move, source, target, bytes, slice);
MOE_STRUCT(ExpertFile, descriptor, path, read, first_offset, record_bytes, experts, checksums, moves, move_count);
MOE_STRUCT(Bank, start, slot_bytes);
MOE_STRUCT(LayerCacheSpec, file, banks, slots, starts, scores);
MOE_STRUCT(PagerSpec, layers, layer_count, slices, ring, ring_slots, readers, piece_bytes, buffers, cpus, cpu_count,
           patience_seconds);
MOE_STRUCT(ExpertOfLayer, layer, expert);
MOE_STRUCT(DiskUsage, read_bytes, waited_nanoseconds, missed_routes, filled_slots);

MOE_API(moe_store_checksum, const uint8_t* record, int64_t bytes, uint64_t* result) {
  return error_of([&] { *result = checksum(record, bytes, 0); });
}

MOE_API(moe_store_create_pager, const PagerSpec* spec, Pager** pager, ExpertCache** caches) {
  return error_of([&] {
    *pager = new Pager(*spec);
    for (int layer = 0; layer < spec->layer_count; ++layer) caches[layer] = &(*pager)->layer(layer);
  });
}

MOE_API(moe_store_destroy_pager, Pager* pager, bool* is_destroyed) {
  return error_of([&] {
    if ((*is_destroyed = pager->stop())) delete pager;
  });
}

MOE_API(moe_store_start_filling, Pager* pager, const ExpertOfLayer* order, int64_t count) {
  return locked(pager, [&] { pager->start_filling({order, size_t(count)}); });
}

MOE_API(moe_store_is_busy, Pager* pager, bool* is_busy) {
  return locked(pager, [&] { *is_busy = pager->is_busy(); });
}

// Fails with the first problem that reading in the background has met.
MOE_API(moe_store_check_background, Pager* pager) {
  return locked(pager, [&] {
    if (!pager->problem().empty()) throw std::runtime_error(pager->problem());
  });
}

MOE_API(moe_store_set_on_gpu, Pager* pager, int32_t layer, int32_t expert, bool is_on_gpu) {
  return locked(pager, [&] { pager->layer(layer).set_on_gpu(expert, is_on_gpu); });
}

MOE_API(moe_store_score_gpus_experts, Pager* pager, int32_t layer, const float* routes) {
  return locked(pager, [&] { pager->layer(layer).score_gpus_experts(routes); });
}

MOE_API(moe_store_read_scores, Pager* pager, int32_t layer, float* scores) {
  return locked(pager, [&] { std::ranges::copy(pager->layer(layer).scores(), scores); });
}

MOE_API(moe_store_read_usage, Pager* pager, int32_t layer, DiskUsage* usage) {
  return locked(pager, [&] { *usage = pager->layer(layer).usage(); });
}

MOE_API(moe_store_hold, ExpertCache* cache, int32_t expert, bool* is_held) {
  return error_of([&] { *is_held = cache->hold(expert); });
}

MOE_API(moe_store_release, ExpertCache* cache, int32_t expert) {
  return error_of([&] { cache->release(expert); });
}

// Reads and checks experts as a call would, and computes nothing.
MOE_API(moe_store_fetch, ExpertCache* cache, const int32_t* routes, int32_t experts) {
  const char* error = error_of([&] {
    if (cache->begin({routes, size_t(experts)}, 0)) return;
    while (!cache->next_wave().empty()) continue;
  });
  cache->end();
  return error;
}

}  // namespace moe::storage
