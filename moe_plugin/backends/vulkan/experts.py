"""A layer with some or all of its experts on a Vulkan device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from moe_plugin.backends.base import LayerBuilder
from moe_plugin.backends.gpu.layer import GpuLayer
from moe_plugin.backends.native.runtime import awake_microseconds
from moe_plugin.backends.vulkan import libraries
from moe_plugin.backends.vulkan.native import Handle, runtime, shader
from moe_plugin.backends.vulkan.uploads import VulkanUploads
from moe_plugin.core.routes import RouteFilter
from moe_plugin.jit import c_api
from moe_plugin.storage.packed import PackedExperts

BANK_BYTES = 1 << 30  # the largest allocation that every device allows


@dataclass(frozen=True)
class VulkanBuilder(LayerBuilder):
    """Builds layers that share a device's workspace."""

    workspace: Handle

    def build(self, on_host: PackedExperts, to_upload: PackedExperts, device_experts: Sequence[int]) -> "VulkanLayer":
        return VulkanLayer(self, on_host, to_upload, device_experts)


class VulkanLayer(GpuLayer):
    """A layer that takes the CPU's tensors, and whose calls return when their output is whole."""

    def __init__(
        self, builder: VulkanBuilder, on_host: PackedExperts, to_upload: PackedExperts, device_experts: Sequence[int]
    ) -> None:
        self._workspace = builder.workspace
        super().__init__(builder, on_host, to_upload, device_experts, runtime())
        # An engine on the CPU computes attention between two layers, on the cores that waiting workers would hold.
        engine_is_on_gpu = torch.cuda.is_initialized()
        self._awake_microseconds = awake_microseconds(self.config.options) if engine_is_on_gpu else 0

    def _upload(self, **fields: Any) -> None:
        shaders = tuple(shader(libraries.codec_shader(codec)) if codec else () for codec in self.config.codecs)
        spec = self._runtime.VulkanLayerSpec(
            workspace=self._workspace.address,
            experts=self.experts,
            slots=len(self.device_experts),
            bank_bytes=BANK_BYTES,
            shaders=shaders,
            **fields,
        )
        self._native = Handle("layer", spec, needs=(self._workspace, self.host))

    def _run(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, route_filter: RouteFilter
    ) -> torch.Tensor:
        ids = route_filter.apply(ids)
        inputs = x.float().contiguous()
        weights = weights.float()
        out = inputs.new_empty(x.shape)
        batch = c_api.batch(self._runtime, inputs, ids, weights, out)
        batch.awake_microseconds = self._awake_microseconds
        self._runtime.moe_vulkan_forward(self._native, batch)
        return out.to(x.dtype)

    def _read_route_counts(self, by_expert: Any, totals: Any) -> None:
        self._runtime.moe_vulkan_read_route_counts(self._native, by_expert, totals)

    def uploads_for(self, layers: Sequence[Self]) -> VulkanUploads:
        return VulkanUploads(layers, [layer._native for layer in layers])
