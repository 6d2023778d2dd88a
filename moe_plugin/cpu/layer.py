"""A layer packed into host memory."""

import functools
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_int64, c_void_p

import torch

from moe_plugin.activation import ACTIVATIONS
from moe_plugin.cpu import pool
from moe_plugin.formats import Codec
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.machine.tiers import Tier
from moe_plugin.native import abi, libraries
from moe_plugin.weight import Weight


class CpuLayer:
    poison = False  # fill scratch and output with NaN before every call; slow, and meant for checks

    def __init__(
        self,
        definition: LayerDefinition,
        tier: Tier,
        precision: str,
        threads: int,
        experts: Sequence[int] | None = None,
    ) -> None:
        """With `experts` it holds only those, numbered from zero."""
        experts = range(definition.experts) if experts is None else experts
        libraries.load(libraries.needed_for(tier, (weight._encoding.codec for weight in definition.weights)))
        runtime, activation = pool.runtime(), definition.activation
        spec = abi.LayerSpec(
            tier=libraries.kernel_table(libraries.tier_library(tier)),
            projections=tuple(_projection_spec(weight, tier) for weight in definition.projections),
            activation=abi.Activation(list(ACTIVATIONS).index(activation.name), tuple(activation.parameters.values())),
            experts=len(experts),
            threads=threads,
            precise=precision == "precise",
            weight_on_input=definition.weight_on_input,
            poison=self.poison,
        )
        handle, nbytes, self._work = c_int64(), c_int64(), POINTER(abi.Work)()
        runtime.moe_create_layer(spec, handle, nbytes, self._work)
        weakref.finalize(self, runtime.moe_destroy_layer, handle.value).atexit = False
        self.handle, self.nbytes, self.threads = handle.value, nbytes.value, threads
        self.runs_on = f"{tier.name}/{precision}"
        self._handle_tensor = torch.tensor([self.handle], device="cpu")
        self._op = torch.ops.moe_plugin.experts.default
        self._pack(definition, experts)

    def _pack(self, definition: LayerDefinition, experts: Sequence[int]) -> None:
        runtime = pool.runtime()
        for slot, expert in enumerate(experts):
            for role, weight in enumerate(definition.projections):
                if weight:
                    matrix = weight._expert(expert)
                    source = abi.Source(*map(abi.plane, (matrix.data, matrix.scale, matrix.zero_point)))
                    bias = None if matrix.bias is None else matrix.bias.data_ptr()
                    runtime.moe_pack(self.handle, slot, role, source, bias, matrix.global_scale)

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return self._op(x, ids, weights, self._handle_tensor)

    def work(self) -> abi.Work:
        """Since it was built. Any thread may ask, at any time."""
        return abi.Work.from_buffer_copy(self._work.contents)

    def packed(self) -> c_void_p:
        """For a device's runtime. It lasts as long as the layer."""
        pool.runtime().moe_show_layer(self.handle, address := c_void_p())
        return address


class PoisonedLayer(CpuLayer):
    poison = True


def _projection_spec(weight: Weight | None, tier: Tier) -> abi.ProjectionSpec:
    if weight is None:
        return abi.ProjectionSpec()
    encoding, (_, rows, columns) = weight._encoding, weight._shape
    block_columns = encoding.format.packed_columns or (encoding.block[1] if encoding.block else columns)
    scale_type = abi.DTYPES.index(encoding.scale_dtype) if encoding.scale_dtype in abi.DTYPES else 0
    kernels = libraries.kernel_table(libraries.codec_library(tier, encoding.codec))
    layout = abi.Layout(rows, columns, block_columns, scale_type, codebook(encoding.codec))
    return abi.ProjectionSpec(kernels, layout, encoding.has_bias)


@functools.cache  # which also keeps it alive for the kernels
def codebook(codec: Codec) -> bytes | None:
    return codec.codebook() if codec.codebook else None
