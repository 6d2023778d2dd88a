"""Packs weights for every back end, since the codecs that know each format's tiles are compiled for the CPU."""

import functools
from collections.abc import Iterable
from ctypes import c_int64
from typing import Any

import torch

from moe_plugin.backends.base import LayerConfig, Options
from moe_plugin.backends.cpu import libraries, runtime
from moe_plugin.core.formats import Codec
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.weight import Encoding, Weight
from moe_plugin.host.tiers import Tier
from moe_plugin.jit import loading
from moe_plugin.jit.c_api import DTYPES
from moe_plugin.storage.layout import ExpertLayout, ProjectionLayout
from moe_plugin.storage.packed import PackedExperts


def describe(definition: LayerDefinition, tier: Tier, options: Options) -> LayerConfig:
    """The definition needs no data."""
    loading.load(libraries.needed_for(tier, (weight._encoding.codec for weight in definition.weights)))
    api = loading.api(libraries.RUNTIME)

    def lay_out(weight: Weight) -> ProjectionLayout:
        encoding, (_, rows, columns) = weight._encoding, weight._shape
        native = api.Layout(*_layout_fields(encoding, rows, columns))
        api.moe_tile_bytes(runtime.codec_kernels(tier, encoding.codec), native, tile_bytes := c_int64())
        return ProjectionLayout(encoding, rows, columns, tile_bytes.value)

    layout = ExpertLayout(
        lay_out(definition.gate) if definition.gate else None, lay_out(definition.up), lay_out(definition.down)
    )
    return LayerConfig(layout, definition.experts, definition.activation, definition.weight_on_input, tier, options)


def pack(definition: LayerDefinition, config: LayerConfig, experts: Iterable[int]) -> PackedExperts:
    packed, api, threads = config.allocate(experts), runtime.on_cores(config.options.cores), config.options.thread_count
    native, kernels = to_native(packed), [runtime.codec_kernels(config.tier, codec) for codec in config.codecs]
    for slot, expert in enumerate(packed.experts):
        for role, weight in enumerate(definition.projections):
            if weight:
                matrix = weight._expert(expert)
                source = api.Source(*map(plane, (matrix.data, matrix.scale, matrix.zero_point)))
                bias = None if matrix.bias is None else matrix.bias.data_ptr()
                api.moe_pack(native, slot, role, kernels[role], threads, source, bias, matrix.global_scale)
    return packed


def to_native(packed: PackedExperts) -> Any:
    """The structure through which every runtime sees them. The caller keeps both alive."""
    api, count = loading.api(libraries.RUNTIME), len(packed.slices)
    slices = (
        (bank.address, each.expert_bytes, each.parts) for bank, each in zip(packed.banks, packed.slices, strict=True)
    )
    layouts = (_layout_fields(p.encoding, p.rows, p.columns) if p else () for p in packed.layout.projections)
    return api.PackedExperts((api.PackedSlice * count)(*slices), count, len(packed.experts), tuple(layouts))


def _layout_fields(encoding: Encoding, rows: int, columns: int) -> tuple[object, ...]:
    scale_type = DTYPES.index(encoding.scale_dtype) if encoding.scale_dtype in DTYPES else 0
    return rows, columns, encoding.block_columns(columns), scale_type, codebook(encoding.codec)


def plane(matrix: torch.Tensor | None) -> tuple[int, ...]:
    """The fields of a Plane. The caller keeps the tensor alive."""
    return () if matrix is None else (matrix.data_ptr(), matrix.stride(0) * matrix.element_size())


@functools.cache  # which also keeps it alive for the kernels
def codebook(codec: Codec) -> bytes | None:
    return codec.codebook() if codec.codebook else None
