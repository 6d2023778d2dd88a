"""A layer with some or all of its experts on a Vulkan device."""

from collections.abc import Sequence
from ctypes import c_bool
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from moe_plugin.backends.base import LayerBuilder
from moe_plugin.backends.gpu import GpuLayer, RouteCounts
from moe_plugin.backends.vulkan import libraries
from moe_plugin.backends.vulkan.native import Handle, runtime, shader
from moe_plugin.jit.c_api import matrix
from moe_plugin.storage.packed import PackedExperts

BANK_BYTES = 1 << 30  # the largest allocation that every device allows


@dataclass(frozen=True)
class VulkanBuilder(LayerBuilder):
    workspace: Handle
    staging: Handle | None = None
    staging_bytes: int = 0

    def build(self, on_host: PackedExperts, to_upload: PackedExperts, device_experts: Sequence[int]) -> "VulkanLayer":
        return VulkanLayer(self, on_host, to_upload, device_experts)


class VulkanLayer(GpuLayer):
    def __init__(self, builder: VulkanBuilder, *experts: Any) -> None:
        self._builder, self.staging_bytes = builder, builder.staging_bytes
        super().__init__(builder, *experts)

    def _upload(self, **fields: Any) -> None:
        workspace, staging = self._builder.workspace, self._builder.staging
        spec = runtime().VulkanLayerSpec(
            workspace=workspace.address,
            staging=staging and staging.address,
            experts=self.experts,
            slots=len(self.device_experts),
            bank_bytes=BANK_BYTES,
            shaders=tuple(shader(libraries.codec_shader(codec)) if codec else () for codec in self.config.codecs),
            **fields,
        )
        self._native = Handle("layer", spec, needs=(workspace, staging, self.host))

    def _run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        inputs, weights = x.float().contiguous(), weights.float()
        out = inputs.new_empty(x.shape)
        batch = runtime().Batch(matrix(inputs), matrix(ids), matrix(weights), out.data_ptr(), *ids.shape)
        runtime().moe_vulkan_forward(self._native, batch)
        return out.to(x.dtype)

    def route_counts(self) -> RouteCounts:
        counts = np.empty(self.experts + 2, np.int64)
        runtime().moe_vulkan_route_counts(self._native, np.ctypeslib.as_ctypes(counts))
        return RouteCounts(counts[:-2], resident=int(counts[-2]), inactive=int(counts[-1]))

    def stage(self, expert: int, offset: int) -> None:
        runtime().moe_vulkan_stage(self._native, expert, offset)

    def is_staged(self) -> bool:
        runtime().moe_vulkan_is_staged(self._native, is_staged := c_bool())
        return is_staged.value

    def _admit(self, expert: int, offset: int, evicted: int, slot: int) -> None:
        runtime().moe_vulkan_admit(self._native, expert, offset, evicted)
