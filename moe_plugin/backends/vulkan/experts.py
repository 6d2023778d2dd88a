"""A layer with some or all of its experts on a Vulkan device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from moe_plugin.backends.base import LayerBuilder
from moe_plugin.backends.gpu.layer import GpuLayer, RouteCounts
from moe_plugin.backends.native.runtime import awake_microseconds
from moe_plugin.backends.vulkan import libraries
from moe_plugin.backends.vulkan.native import Handle, runtime, shader
from moe_plugin.backends.vulkan.uploads import VulkanUploads
from moe_plugin.core.routes import RouteFilter
from moe_plugin.jit.c_api import matrix
from moe_plugin.storage.packed import PackedExperts

BANK_BYTES = 1 << 30  # the largest allocation that every device allows


@dataclass(frozen=True)
class VulkanBuilder(LayerBuilder):
    workspace: Handle

    def build(self, on_host: PackedExperts, to_upload: PackedExperts, device_experts: Sequence[int]) -> "VulkanLayer":
        return VulkanLayer(self, on_host, to_upload, device_experts)


class VulkanLayer(GpuLayer):
    def __init__(self, builder: VulkanBuilder, *experts: Any) -> None:
        self._workspace = builder.workspace
        super().__init__(builder, *experts)
        # An engine on the CPU computes attention between two layers, on the cores that waiting workers would hold.
        engine_is_on_gpu = torch.cuda.is_initialized()
        self._awake_microseconds = awake_microseconds(self.config.options) if engine_is_on_gpu else 0

    def _upload(self, **fields: Any) -> None:
        shaders = tuple(shader(libraries.codec_shader(codec)) if codec else () for codec in self.config.codecs)
        spec = runtime().VulkanLayerSpec(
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
        batch = runtime().Batch(matrix(inputs), matrix(ids), matrix(weights), out.data_ptr(), *ids.shape)
        batch.awake_microseconds = self._awake_microseconds
        runtime().moe_vulkan_forward(self._native, batch)
        return out.to(x.dtype)

    def route_counts(self) -> RouteCounts:
        counts = np.empty(self.experts + 2, np.int64)
        runtime().moe_vulkan_route_counts(self._native, np.ctypeslib.as_ctypes(counts))
        resident, inactive = counts[self.experts :].tolist()
        return RouteCounts(counts[: self.experts], resident, inactive)

    def uploads_for(self, layers: Sequence[Self]) -> VulkanUploads:
        return VulkanUploads(layers, [layer._native for layer in layers])
