// Everything but the forward pass, for ctypes; see moe_plugin/native/abi.py. Each function returns null or an error.
#include <atomic>
#include <chrono>
#include <vector>

#include "bindings/guarded.h"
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

const char* forward_for_device(int64_t handle, const Batch* batch) {
  return guarded(
      [&](Process& process) { forward(process.layer(handle), *batch, process.pool(), process.workspace()); });
}

// Work done per second by a task for each thread.
template <class Task>
double rate_of(Pool& pool, const Crew& crew, Task task) {
  std::atomic<int64_t> work{0};
  const auto start = std::chrono::steady_clock::now();
  pool.run_on_nodes(
      crew, [&](int share) { return crew.shares[share].threads; },
      [&](int share, int index, int) { work += task(share, index); });
  return work / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

MOE_EXPORT const char* moe_set_cores(const int32_t* core_of_cpu, int32_t cpus, const int32_t* node_of_core,
                                     int32_t cores) {
  return guarded([&](Process& process) {
    process.pool().set_topology({{core_of_cpu, core_of_cpu + cpus}, {node_of_core, node_of_core + cores}});
  });
}

MOE_EXPORT const char* moe_create_layer(const LayerSpec* spec, int64_t* handle, int64_t* bytes, const Work** work) {
  return guarded([&](Process& process) {
    auto layer = std::make_unique<Layer>(*spec, process.pool().topology());
    *bytes = layer->bytes();
    *work = &layer->work();
    *handle = process.add(std::move(layer));
  });
}

MOE_EXPORT const char* moe_destroy_layer(int64_t handle) {
  return guarded([&](Process& process) { process.remove(handle); });
}

MOE_EXPORT const char* moe_show_layer(int64_t handle, const PackedLayer** packed) {
  return guarded([&](Process& process) { *packed = &process.layer(handle).show(handle, forward_for_device); });
}

MOE_EXPORT const char* moe_pack(int64_t handle, int32_t expert, int32_t role, const Source* source, const float* bias,
                                float multiplier) {
  return guarded([&](Process& process) {
    process.layer(handle).pack(process.pool(), expert, Role(role), *source, bias, multiplier);
  });
}

// `codes` and `scales` are contiguous; `columns` is a multiple of 32.
MOE_EXPORT const char* moe_quantize(const TierKernels* tier, int32_t threads, const Plane* from, int32_t type,
                                    int32_t rows, int32_t columns, int32_t bits, uint8_t* codes, uint16_t* scales) {
  return guarded([&](Process& process) {
    Pool& pool = process.pool();
    pool.run(pool.topology().crew(threads), ceil_div(rows, kTileRows), [&](int tile, int) {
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
MOE_EXPORT const char* moe_measure_reading(int64_t handle, const TierKernels* tier, int32_t variant,
                                           double* bytes_per_second) {
  return guarded([&](Process& process) {
    const Layer& layer = process.layer(handle);
    *bytes_per_second = rate_of(process.pool(), layer.crew(), [&](int share, int index) {
      const Pages& bank = layer.slices()[share].bank();
      const int64_t bytes = bank.size() / layer.crew().shares[share].threads / 4096 * 4096;
      return tier->read_memory(bank.data() + index * bytes, bytes, variant);
    });
  });
}

MOE_EXPORT const char* moe_measure_multiplying(const TierKernels* tier, int32_t threads, int32_t variant,
                                               double* operations_per_second) {
  return guarded([&](Process& process) {
    *operations_per_second = rate_of(process.pool(), process.pool().topology().crew(threads),
                                     [&](int, int) { return tier->multiply_in_registers(1 << 22, variant); });
  });
}

}  // namespace moe
