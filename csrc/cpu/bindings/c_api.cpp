// All of the CPU back end that Python calls, except the forward passes, which are torch ops.
#include <atomic>
#include <chrono>
#include <vector>

#include "common/c_api.h"
#include "cpu/product/packing.h"
#include "cpu/runtime/process.h"

namespace moe {
namespace {

template <class Function>
const char* guarded(Function function) noexcept {
  return error_of([&] {
    Process process;
    function(process);
  });
}

// Work done per second by a task for each thread.
template <class Task>
double rate_of(Pool& pool, const ThreadGroup& thread_group, Task task) {
  std::atomic<int64_t> work{0};
  const auto start = std::chrono::steady_clock::now();
  pool.run_on_nodes(
      thread_group, [&](int share) { return thread_group.shares[share].threads; },
      [&](int share, int index, int) { work += task(share, index); });
  return work / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

// A layer's Work at one moment.
struct WorkDone {
  int64_t routes, inactive_routes, bytes, nanoseconds;
};

MOE_COMMON_API();
MOE_TABLE(constants, {"tile_rows", kTileRows}, {"step_columns", kStepColumns}, {"most_bytes_of_rows", kMostBytesOfRows},
          {"read_patterns", kReadPatterns});
MOE_TABLE(peaks, {"fp32", Peak::kFloats}, {"int8", Peak::kBytes}, {"int8_with_16_bit_sums", Peak::kBytesIntoHalfSums});
MOE_STRUCT(WorkDone, routes, inactive_routes, bytes, nanoseconds);
MOE_STRUCT(Layout, rows, columns, block_columns, scale_type, codebook);
MOE_STRUCT(PackedRows, first_row, rows, has_bias, tile_bytes, tiles_offset, bias_offset, multiplier_offset);
MOE_STRUCT(MatrixSlice, bank, slot_bytes, starts, part);
MOE_STRUCT(PackedSlice, bank, expert_bytes, parts, bank_bytes, starts);
MOE_STRUCT(PackedExperts, first_slice, slice_count, slots, layouts, cache);
MOE_STRUCT(HostLayer, handle, forward, experts);
MOE_STRUCT(CpuLayerSpec, tier, kernels, experts, computation, threads, idle_while_decoding);
MOE_STRUCT(LinearPart, layout, slices, slice_count, kernels);
MOE_STRUCT(LinearSpec, tier, parts, part_count, threads, precise, poison);
MOE_STRUCT(Plane, start, row_bytes);
MOE_STRUCT(Source, data, scales, zero_points);

MOE_API(moe_set_cores, const int32_t* core_of_cpu, int32_t cpus, const int32_t* node_of_core,
        const int32_t* cache_of_core, int32_t cores) {
  return guarded([&](Process& process) {
    process.pool().set_topology({{core_of_cpu, core_of_cpu + cpus},
                                 {node_of_core, node_of_core + cores},
                                 {cache_of_core, cache_of_core + cores}});
  });
}

// Has the pool run its jobs on OpenMP's threads. It takes the addresses of the three functions of an OpenMp.
MOE_API(moe_share_threads, void* parallel, void* max_threads, void* thread_number) {
  return guarded([&](Process& process) {
    process.pool().share_threads_with({reinterpret_cast<decltype(OpenMp::parallel)>(parallel),
                                       reinterpret_cast<int (*)()>(max_threads),
                                       reinterpret_cast<int (*)()>(thread_number)});
  });
}

MOE_API(moe_tune_decoding, int32_t threads) {
  return guarded([&](Process& process) { process.pool().tune(threads); });
}

// Reads how many threads the latest decoding batch had, without waiting for a call that is under way.
MOE_API(moe_read_decoding_threads, int32_t* threads) {
  return error_of([&] { *threads = LayerCall::decoding_threads; });
}

MOE_API(moe_tile_bytes, const CodecKernels* kernels, const Layout* layout, int64_t* bytes) {
  return error_of([&] { *bytes = kernels->tile_bytes(*layout); });
}

MOE_API(moe_pack, const Layout* layout, const MatrixSlice* slices, int32_t slice_count, int32_t slot,
        const CodecKernels* kernels, int32_t threads, const Source* source, const float* bias, float multiplier) {
  return guarded([&](Process& process) {
    const PackedMatrix matrix{*layout, {slices, slices + slice_count}};
    pack(process.pool(), threads, matrix, slot, *kernels, *source, bias, multiplier);
  });
}

// Runs a layer of experts for a GPU's runtime, which has no tensors.
MOE_API(moe_forward, int64_t handle, const Batch* batch) {
  return guarded(
      [&](Process& process) { forward(process.experts().at(handle), *batch, process.pool(), process.workspace()); });
}

MOE_API(moe_create_layer, const CpuLayerSpec* spec, HostLayer* created, const Work** work) {
  return guarded([&](Process& process) {
    auto layer = std::make_unique<Layer>(*spec, process.pool().topology());
    *work = &layer->work();
    *created = {process.experts().add(std::move(layer)), moe_forward, spec->experts};
  });
}

MOE_API(moe_destroy_layer, int64_t handle) {
  return guarded([&](Process& process) { process.experts().remove(handle); });
}

MOE_API(moe_create_linear, const LinearSpec* spec, int64_t* handle) {
  return guarded([&](Process& process) {
    *handle = process.linears().add(std::make_unique<Linear>(*spec, process.pool().topology()));
  });
}

MOE_API(moe_destroy_linear, int64_t handle) {
  return guarded([&](Process& process) { process.linears().remove(handle); });
}

// Reads a layer's counters, without waiting for a call that is under way.
MOE_API(moe_read_work, const Work* work, WorkDone* done) {
  return error_of([&] { *done = {work->routes, work->inactive_routes, work->bytes, work->nanoseconds}; });
}

// Rounds a matrix to codes of that many bits. `codes` and `scales` are contiguous; `columns` is a multiple of 32.
MOE_API(moe_quantize, const TierKernels* tier, int32_t threads, const Plane* from, int32_t type, int32_t rows,
        int32_t columns, int32_t bits, uint8_t* codes, uint16_t* scales) {
  return guarded([&](Process& process) {
    Pool& pool = process.pool();
    pool.run(pool.topology().thread_group(threads), ceil_div(rows, kTileRows), [&](int tile, int) {
      std::vector<float> values(columns);
      for (int64_t row = tile * kTileRows; row < std::min(rows, (tile + 1) * kTileRows); ++row) {
        tier->to_floats(from->row(row), Dtype(type), 1, columns, values.data());
        tier->quantize(values.data(), columns / 32, bits, codes + row * columns * bits / 8,
                       scales + row * columns / 32);
      }
    });
  });
}

// Reads the layer's own weights, so that the limit is measured on the very pages that the kernels read.
MOE_API(moe_measure_reading, int64_t handle, const TierKernels* tier, int32_t pattern, double* bytes_per_second) {
  return guarded([&](Process& process) {
    const Layer& layer = process.experts().at(handle);
    const PackedExperts& experts = layer.spec().experts;
    constexpr int64_t kPage = 4096;
    const ThreadGroup& thread_group = layer.division().thread_group();
    const int64_t pages = experts.slots * experts.expert_bytes() / thread_group.threads / kPage;
    *bytes_per_second = rate_of(process.pool(), thread_group, [&](int share, int index) {
      // The thread's run of pages, as if the slices' banks lay one after another.
      int64_t first = (thread_group.shares[share].first_thread + index) * pages;
      int64_t read = 0;
      for (const PackedSlice& slice : experts.slices()) {
        const int64_t size = experts.slots * slice.expert_bytes / kPage;
        const int64_t from = std::max<int64_t>(first, 0);
        const int64_t to = std::min(first + pages, size);
        if (from < to) read += tier->read_memory(slice.bank + from * kPage, (to - from) * kPage, pattern);
        first -= size;
      }
      return read;
    });
  });
}

MOE_API(moe_measure_multiplying, const TierKernels* tier, int32_t threads, Peak peak, double* operations_per_second) {
  return guarded([&](Process& process) {
    *operations_per_second = rate_of(process.pool(), process.pool().topology().thread_group(threads),
                                     [&](int, int) { return tier->multiply_in_registers(1 << 22, peak); });
  });
}

}  // namespace moe
