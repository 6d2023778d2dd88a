// All of the CUDA back end that Python calls.
#include <stdexcept>

#include "common/c_api.h"
#include "cuda/runtime/forward.h"
#include "cuda/runtime/graph.h"
#include "cuda/runtime/hand_off/early_waits.h"
#include "cuda/runtime/linear.h"
#include "cuda/runtime/memory/pinned_memory.h"
#include "cuda/runtime/memory/sleep.h"
#include "cuda/runtime/streaming/uploads.h"

namespace moe::gpu {
namespace {

template <class Function>
const char* in_own_process(const Workspace& workspace, Function function) noexcept {
  return error_of([&] {
    if (workspace.process != getpid()) {
      throw std::runtime_error(
          "this process was forked from the one that put these experts on the GPU, and has neither its CUDA context "
          "nor its pinned memory. Start processes with the 'spawn' method, and build the experts in each.");
    }
    function();
  });
}

template <class Function>
const char* on_device(const Workspace& workspace, Function function) noexcept {
  return in_own_process(workspace, [&] {
    const OnDevice guard(workspace.spec.device);
    function();
  });
}

template <class Function>
const char* with_workspace(Workspace& workspace, Function function) noexcept {
  return on_device(workspace, [&] {
    const std::lock_guard lock(workspace.scratch->mutex);
    function();
  });
}

template <class Function>
const char* while_awake(const Workspace& workspace, Function function) noexcept {
  return on_device(workspace, [&] {
    require_awake(workspace.spec.device);
    function();
  });
}

template <class Function>
const char* on_device(int device, Function function) noexcept {
  return error_of([&] {
    const OnDevice guard(device);
    function();
  });
}

std::vector<const void*> banks_of(std::span<Layer* const> layers) {
  std::vector<const void*> banks;
  for (const Layer* layer : layers) banks.push_back(layer->bank());
  return banks;
}

}  // namespace

// One call of a layer, to be captured in a graph.
struct LayerCall {
  Layer* layer;
  Batch batch;
};

MOE_COMMON_API();
MOE_TABLE(constants, {"reproducible_tokens", kReproducibleTokens}, {"encoded_row_multiple", kEncodedRowMultiple});
MOE_STRUCT(RouteTotals, resident, inactive, streamed);
MOE_STRUCT(WorkspaceSpec, device, experts, width, intermediate, max_top_k, most_routes, scratch_bytes,
           shares_scratch_with, hand_off_tokens, hand_off_routes, load_bytes, piece_bytes, ring_bytes, patience_seconds,
           probe_seconds, may_use_memory_operations, may_use_host_functions);
MOE_STRUCT(CudaLayerSpec, workspace, computation, to_upload, uploaded_slots, device_experts, on_host, device_slots,
           host_slots, kernels, codebook_bytes, awake_microseconds, is_pipelined);
MOE_STRUCT(RouteFilter, is_padding, real_rows, expert_map, mapped_experts, rows_before);
MOE_STRUCT(LayerCall, layer, batch);
MOE_STRUCT(Keep, expert, evicted, slot, is_kept);
MOE_STRUCT(SlotChange, layer, expert, slot);
MOE_STRUCT(Layout, rows, columns, block_columns, scale_type, codebook);
MOE_STRUCT(TilePlace, first_output, rows, multiplier);
MOE_STRUCT(SectionSpec, kernels, layout, tile_bytes, tiles_offset, places_offset, codebook_offset, places_on_host,
           tiles);
MOE_STRUCT(CudaLinearSpec, sections, section_count, device, outputs, precise);

MOE_API(moe_cuda_create_workspace, const WorkspaceSpec* spec, Workspace** workspace, bool* uses_host_functions) {
  return error_of([&] {
    const OnDevice guard(spec->device);
    *workspace = new Workspace(*spec);
    *uses_host_functions = (*workspace)->hand_off && (*workspace)->hand_off->doorbell.uses_host_functions();
  });
}

// Destroys a workspace, unless its hand-off has failed: its worker may then be stuck, and still use its buffers.
MOE_API(moe_cuda_destroy_workspace, Workspace* workspace) {
  return on_device(*workspace, [&] {
    if (!workspace->hand_off || !workspace->hand_off->worker.has_failed()) delete workspace;
  });
}

MOE_API(moe_cuda_expect_work, Workspace* workspace) {
  return in_own_process(*workspace, [&] {
    if (!workspace->hand_off) return;
    workspace->hand_off->worker.throw_if_failed();
    workspace->hand_off->worker.wake();
    const std::lock_guard lock(workspace->scratch->mutex);
    workspace->look_ahead.begin_step();
  });
}

MOE_API(moe_cuda_create_layer, const CudaLayerSpec* spec, Layer** layer) {
  return with_workspace(*spec->workspace, [&] { *layer = new Layer(*spec); });
}

MOE_API(moe_cuda_pin_experts, Layer* layer, bool* is_pinned) {
  return with_workspace(layer->workspace(), [&] { *is_pinned = layer->pin_experts(); });
}

MOE_API(moe_cuda_unpin_experts, Layer* layer) {
  return with_workspace(layer->workspace(), [&] { layer->unpin_experts(); });
}

// Finds out whether that many more bytes can be pinned by pinning them, since no system tells its limit.
MOE_API(moe_cuda_can_pin, const Workspace* workspace, int64_t bytes, bool* can_pin) {
  return on_device(*workspace, [&] {
    const Mapping pages = map_pages(bytes);
    *can_pin = pages && pin(pages.get(), bytes, cudaHostRegisterDefault);
  });
}

// Destroys a layer once the device is idle, since work that is still queued may need it, and the CPU's share of it.
MOE_API(moe_cuda_destroy_layer, Layer* layer) {
  return on_device(layer->workspace(), [&] {
    {
      const std::lock_guard lock(layer->workspace().scratch->mutex);
      layer->workspace().look_ahead.forget(layer);
    }
    succeeded(cudaDeviceSynchronize());
    delete layer;
  });
}

MOE_API(moe_cuda_forward, Layer* layer, const Batch* batch, const RouteFilter* filter, double break_even_routes,
        Keep* keeps, size_t keep_count, cudaStream_t stream) {
  return while_awake(layer->workspace(),
                     [&] { forward(*layer, *batch, *filter, {break_even_routes, {keeps, keep_count}}, stream); });
}

// Captures calls of layers that share a workspace, and replays them. The second replay starts from the state that the
// first has left.
MOE_API(moe_cuda_replay_twice, const LayerCall* calls, size_t count) {
  const Workspace& workspace = calls[0].layer->workspace();
  return while_awake(workspace, [&] {
    const Stream stream = new_stream();
    const Graph graph(stream.get(), [&] {
      for (const LayerCall& call : std::span(calls, count)) forward(*call.layer, call.batch, {}, {}, stream.get());
    });
    for (int replay = 0; replay < 2; ++replay) check(graph.launch(stream.get()), "replaying a graph");
    check(cudaStreamSynchronize(stream.get()), "replaying a graph");
    if (workspace.hand_off) workspace.hand_off->worker.throw_if_failed();
  });
}

MOE_API(moe_cuda_probe_early_wait, int32_t device, bool in_graph, bool* passes_early) {
  return on_device(device, [&] { *passes_early = wait_passes_early(in_graph); });
}

MOE_API(moe_cuda_read_route_counts, const Layer* layer, int64_t* by_expert, RouteTotals* totals) {
  return in_own_process(layer->workspace(), [&] {
    layer->read_counts_by_expert(by_expert);
    *totals = layer->route_totals();
  });
}

MOE_API(moe_cuda_create_uploads, Layer* const* layers, size_t count, Uploads** uploads) {
  return error_of([&] { *uploads = new Uploads({layers, count}); });
}

// Destroys the uploads without touching their layers, which may have been destroyed first.
MOE_API(moe_cuda_destroy_uploads, Uploads* uploads) {
  return on_device(uploads->device, [&] { delete uploads; });
}

MOE_API(moe_cuda_read_all_counts, const Uploads* uploads, void* counts, size_t row_length) {
  return in_own_process(uploads->any_workspace(),
                        [&] { uploads->read_route_counts(static_cast<int64_t*>(counts), row_length); });
}

MOE_API(moe_cuda_remap, Uploads* uploads, const SlotChange* changes, size_t count, cudaStream_t stream) {
  return while_awake(uploads->any_workspace(), [&] { uploads->remap({changes, count}, stream); });
}

MOE_API(moe_cuda_start_uploads, Uploads* uploads, const SlotChange* changes, size_t count, int64_t first_number) {
  return while_awake(uploads->any_workspace(), [&] { uploads->start({changes, count}, first_number); });
}

MOE_API(moe_cuda_last_arrived, Uploads* uploads, int64_t* number) {
  return on_device(uploads->any_workspace(), [&] { *number = uploads->last_arrived(); });
}

MOE_API(moe_cuda_allow_sleep, bool is_allowed) {
  return error_of([&] { allow_sleep(is_allowed); });
}

MOE_API(moe_cuda_bytes_to_save, int32_t device, Layer* const* refilled, size_t count, int64_t* bytes) {
  return error_of([&] { *bytes = bytes_to_save(device, banks_of({refilled, count})); });
}

MOE_API(moe_cuda_release_memory, int32_t device, Layer* const* refilled, size_t count, int64_t* bytes) {
  return on_device(device, [&] { *bytes = release_memory(device, banks_of({refilled, count})); });
}

MOE_API(moe_cuda_restore_memory, int32_t device) {
  return on_device(device, [&] { restore_memory(device); });
}

MOE_API(moe_cuda_refill, const Layer* layer, const int32_t* experts) {
  return with_workspace(layer->workspace(), [&] { layer->refill(experts); });
}

// Copies the start of the CPU's banks as streaming would copy experts, and waits.
MOE_API(moe_cuda_time_copies, const Layer* layer, int32_t experts) {
  Workspace& workspace = layer->workspace();
  return with_workspace(workspace, [&] {
    const Workspace::StreamBuffer& buffer = workspace.stream_buffers[0];
    workspace.look_ahead.forget_buffers();
    check(cudaStreamWaitEvent(workspace.copies.get(), buffer.emptied.get(), 0), "ordering copies");
    for (int slot = 0; slot < experts; ++slot) layer->copy_bank(slot, buffer.bank.get());
    check(cudaStreamSynchronize(workspace.copies.get()), "timing copies");
  });
}

MOE_API(moe_cuda_linear_scratch, const CudaLinearSpec* spec, int64_t* row_bytes) {
  return error_of([&] { *row_bytes = Linear(*spec, nullptr, nullptr).scratch_row_bytes(); });
}

MOE_API(moe_cuda_linear, const CudaLinearSpec* spec, const uint8_t* bytes, const float* bias, const Matrix* x,
        int32_t tokens, uint8_t* scratch, uint8_t* out, cudaStream_t stream) {
  return on_device(spec->device, [&] { Linear(*spec, bytes, stream).multiply(*x, tokens, bias, scratch, out); });
}

MOE_API(moe_cuda_decode_slab, const CudaLinearSpec* spec, const uint8_t* bytes, int32_t first, int32_t count,
        uint8_t* out, Dtype type, cudaStream_t stream) {
  return on_device(spec->device, [&] { Linear(*spec, bytes, stream).decode_slab(first, count, out, type); });
}

MOE_API(moe_cuda_decode_rows, const CudaLinearSpec* spec, const uint8_t* bytes, const Matrix* ids, int32_t count,
        uint8_t* out, Dtype type, cudaStream_t stream) {
  return on_device(spec->device, [&] { Linear(*spec, bytes, stream).decode_rows(*ids, count, out, type); });
}

MOE_API(moe_cuda_map_memory, int32_t device, size_t bytes, MappedMemory** memory, void** for_host, void** for_device) {
  return on_device(device, [&] {
    *memory = new MappedMemory(bytes);
    *for_host = (*memory)->on_host<void>();
    *for_device = (*memory)->on_device(*for_host);
  });
}

// Frees mapped memory once the device is idle, since work that is still queued may read it.
MOE_API(moe_cuda_unmap_memory, int32_t device, MappedMemory* memory) {
  return on_device(device, [&] {
    succeeded(cudaDeviceSynchronize());
    delete memory;
  });
}

}  // namespace moe::gpu
