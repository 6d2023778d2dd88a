"""A layer with some or all of its experts on a Vulkan device."""

from collections.abc import Sequence
from ctypes import c_bool
from dataclasses import dataclass

import numpy as np
import torch

from moe_plugin.device import op
from moe_plugin.device.interface import Prepared
from moe_plugin.device.layer import DeviceLayer, Tally, Upload
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.native.abi import Batch, matrix
from moe_plugin.vulkan import abi, libraries
from moe_plugin.vulkan.native import Handle, runtime, shader

BANK_BYTES = 1 << 30  # the largest allocation that every device allows


@dataclass(frozen=True)
class PreparedVulkan(Prepared):
    workspace: Handle
    staging: Handle | None = None
    staging_bytes: int = 0

    def build(self, definition: LayerDefinition, device_experts: Sequence[int]) -> "VulkanLayer":
        return VulkanLayer(definition, self, device_experts)


class VulkanLayer(DeviceLayer):
    def __init__(self, definition: LayerDefinition, prepared: PreparedVulkan, device_experts: Sequence[int]) -> None:
        self._prepared, self._width, self.staging_bytes = prepared, definition.width, prepared.staging_bytes
        self._shaders = [libraries.codec_shader(each.codec) if each else None for each in definition.encodings]
        super().__init__(definition, prepared, device_experts)
        self._handle_tensor = op.register(self)

    def _upload(self, upload: Upload) -> None:
        workspace, staging, source = self._prepared.workspace, self._prepared.staging, upload.source or self.host
        assert source
        spec = abi.LayerSpec(
            workspace=workspace.address,
            staging=staging and staging.address,
            source=source.packed(),
            on_host=self.host and self.host.packed(),
            source_slots=upload.source_slots,
            device_slots=upload.device_slots,
            host_slots=upload.host_slots,
            experts=self.experts,
            slots=len(self.device_experts),
            bank_bytes=BANK_BYTES,
            shaders=tuple(map(shader, self._shaders)),
        )
        self._native = Handle("layer", spec, needs=(workspace, staging, self.host))

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return op.experts(x, ids, weights, self._handle_tensor)

    def run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        op.check(x, ids, weights, self.target.gpu.device, self._width)
        if ids.numel() == 0:
            return x.new_zeros(x.shape)
        inputs, weights = x.float().contiguous(), weights.float()
        out = inputs.new_empty(x.shape)
        runtime().moe_vulkan_forward(
            self._native, Batch(matrix(inputs), matrix(ids), matrix(weights), out.data_ptr(), *ids.shape)
        )
        return out.to(x.dtype)

    def tally(self) -> Tally:
        counts = np.empty(self.experts + 2, np.int64)
        runtime().moe_vulkan_tally(self._native, counts.ctypes.data)
        return Tally(counts[:-2], resident=int(counts[-2]), inactive=int(counts[-1]))

    def stage(self, expert: int, offset: int) -> None:
        runtime().moe_vulkan_stage(self._native, expert, offset)

    def is_staged(self) -> bool:
        runtime().moe_vulkan_is_staged(self._native, is_staged := c_bool())
        return is_staged.value

    def _admit(self, expert: int, offset: int, evicted: int, slot: int) -> None:
        runtime().moe_vulkan_admit(self._native, expert, offset, evicted)
