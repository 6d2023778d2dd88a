"""A linear layer that runs on the CPU."""

from collections.abc import Sequence
from ctypes import c_int64
from typing import Any

import torch

from moe_plugin.backends.base import Layer, Options
from moe_plugin.backends.linear import PackedLinear
from moe_plugin.backends.native import libraries, runtime
from moe_plugin.backends.packing.matrix import layout_fields, pack_matrix
from moe_plugin.core.weight import Weight
from moe_plugin.host.tiers import Tier
from moe_plugin.jit import loading
from moe_plugin.jit.c_api import array
from moe_plugin.storage.matrix import PackedMatrix


class CpuLinear(PackedLinear):
    """A linear layer in RAM, packed from weights of one matrix each."""

    handle: torch.Tensor

    def __init__(self, weights: Sequence[Weight], tier: Tier, options: Options) -> None:
        super().__init__()
        loading.load(libraries.needed_for(tier, (weight._encoding.codec for weight in weights)))  # all at once
        matrices = [pack_matrix(weight, tier, options) for weight in weights]
        formats = dict.fromkeys(weight._format.name for weight in weights)
        self.kernel = f"{'+'.join(formats)}/{tier.name}/{options.precision}"
        self.outputs = sum(matrix.layout.rows for matrix in matrices)
        self._inputs = matrices[0].layout.columns
        self.nbytes = sum(bank.size for matrix in matrices for bank in matrix.banks)

        api = runtime.for_layer(options)
        parts = [_native_part(api, matrix, tier) for matrix in matrices]
        spec = api.LinearSpec(
            tier=runtime.tier_kernels(tier),
            parts=array(api.LinearPart, parts),
            part_count=len(parts),
            threads=options.thread_count,
            precise=options.precision == "precise",
            poison=options.poison or Layer.always_poisons,
        )
        handle = c_int64()
        api.moe_create_linear(spec, handle)
        runtime.destroy_with(self, api.moe_destroy_linear, handle.value, needs=matrices)
        self.register_buffer("handle", torch.tensor([handle.value], device="cpu"), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.moe_plugin.linear.default(x, self.handle, self.outputs)

    def rows(self, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return torch.ops.moe_plugin.rows.default(ids[:, None], self.handle, self._inputs).to(dtype)


def _native_part(api: Any, matrix: PackedMatrix, tier: Tier) -> Any:
    layout = matrix.layout
    return api.LinearPart(
        layout=layout_fields(layout.encoding, layout.rows, layout.columns),
        slices=array(api.MatrixSlice, matrix.slices),
        slice_count=len(matrix.slices),
        kernels=runtime.codec_kernels(tier, layout.encoding.codec),
    )
