// The CUDA back end, for ctypes; see moe_plugin/cuda/abi.py. Each function returns null or an error.
#include "bindings/guarded.h"
#include "cuda/runtime/forward.h"

namespace moe::gpu {
namespace {

template <class Function>
const char* on_device(int device, Function function) noexcept {
  return error_of([&] {
    const OnDevice guard(device);
    function();
  });
}

template <class Function>
const char* with_workspace(Workspace& workspace, Function function) noexcept {
  return on_device(workspace.spec.device, [&] {
    const std::lock_guard lock(workspace.mutex);
    function();
  });
}

}  // namespace

MOE_EXPORT const char* moe_cuda_create_workspace(const WorkspaceSpec* spec, Workspace** workspace,
                                                 bool* uses_host_functions) {
  return on_device(spec->device, [&] {
    *workspace = new Workspace(*spec);
    *uses_host_functions = (*workspace)->hand_off && (*workspace)->hand_off->doorbell.uses_host_functions();
  });
}

// One that has failed is kept, since its worker may be stuck with its buffers in hand.
MOE_EXPORT const char* moe_cuda_destroy_workspace(Workspace* workspace) {
  return on_device(workspace->spec.device, [&] {
    if (!workspace->hand_off || !workspace->hand_off->worker.has_failed()) delete workspace;
  });
}

MOE_EXPORT const char* moe_cuda_expect_work(Workspace* workspace) {
  return error_of([&] {
    if (!workspace->hand_off) return;
    workspace->hand_off->worker.throw_if_failed();
    workspace->hand_off->worker.wake();
  });
}

MOE_EXPORT const char* moe_cuda_create_layer(const LayerSpec* spec, Layer** layer, bool* is_pinned) {
  return with_workspace(*spec->workspace, [&] {
    *layer = new Layer(*spec);
    *is_pinned = (*layer)->is_pinned();
  });
}

// Work that is still on its way may need the layer, and the CPU's share of it.
MOE_EXPORT const char* moe_cuda_destroy_layer(Layer* layer) {
  return on_device(layer->workspace().spec.device, [&] {
    succeeded(cudaDeviceSynchronize());
    delete layer;
  });
}

MOE_EXPORT const char* moe_cuda_forward(const Layer* layer, const Batch* batch, double break_even_routes,
                                        cudaStream_t stream) {
  return on_device(layer->workspace().spec.device, [&] { forward(*layer, *batch, break_even_routes, stream); });
}

MOE_EXPORT const char* moe_cuda_read_tally(const Layer* layer, uint64_t* counts) {
  return error_of([&] { layer->read_tally(counts); });
}

MOE_EXPORT const char* moe_cuda_stage(const Layer* layer, int32_t expert, int64_t offset) {
  return with_workspace(layer->workspace(), [&] { layer->stage(expert, offset); });
}

MOE_EXPORT const char* moe_cuda_is_staged(Workspace* workspace, bool* is_staged) {
  return with_workspace(*workspace, [&] {
    const cudaError_t status = cudaEventQuery(workspace->staging.filled.get());
    *is_staged = succeeded(status);
    if (status != cudaErrorNotReady) check(status, "copying an expert");
  });
}

MOE_EXPORT const char* moe_cuda_admit(Layer* layer, int32_t expert, int64_t offset, int32_t evicted, int32_t slot,
                                      cudaStream_t stream) {
  return with_workspace(layer->workspace(), [&] { layer->admit(expert, offset, evicted, slot, stream); });
}

// Copies each of the CPU's experts as streaming would, and waits.
MOE_EXPORT const char* moe_cuda_rehearse_copies(const Layer* layer) {
  Workspace& workspace = layer->workspace();
  return with_workspace(workspace, [&] {
    const Workspace::Dock& dock = workspace.docks[0];
    check(cudaStreamWaitEvent(workspace.copies.get(), dock.emptied.get(), 0), "ordering copies");
    for (int slot = 0; slot < layer->on_host()->experts; ++slot)
      layer->copy_expert(*layer->on_host(), slot, dock.bank.get());
    check(cudaStreamSynchronize(workspace.copies.get()), "timing copies");
  });
}

}  // namespace moe::gpu
