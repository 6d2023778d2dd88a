"""Packs weights for every back end, since the codecs that know each format's tiles are compiled for the CPU."""

import ctypes
import functools
from collections.abc import Iterable, Iterator, Sequence
from ctypes import c_int64
from typing import Any

import torch

from moe_plugin.backends.base import LayerConfig, Options
from moe_plugin.backends.native import libraries, runtime
from moe_plugin.core.formats import Codec
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.weight import Encoding
from moe_plugin.host.tiers import Tier
from moe_plugin.jit import loading
from moe_plugin.jit.c_api import DTYPES
from moe_plugin.storage.layout import ExpertLayout, ProjectionLayout
from moe_plugin.storage.packed import PackedExperts


def describe(definition: LayerDefinition, tier: Tier, options: Options) -> LayerConfig:
    """The definition needs no data."""
    layout = lay_out(definition.encodings, *definition.up._shape[1:], tier)
    return LayerConfig(layout, definition.experts, definition.activation, definition.weight_on_input, tier, options)


def lay_out(encodings: Sequence[Encoding | None], intermediate: int, width: int, tier: Tier) -> ExpertLayout:
    loading.load(libraries.needed_for(tier, (encoding.codec for encoding in encodings if encoding)))
    api, (gate, up, down) = loading.api(libraries.RUNTIME), encodings
    assert up and down

    def one(encoding: Encoding, rows: int, columns: int) -> ProjectionLayout:
        native = api.Layout(*_layout_fields(encoding, rows, columns))
        api.moe_tile_bytes(runtime.codec_kernels(tier, encoding.codec), native, tile_bytes := c_int64())
        return ProjectionLayout(encoding, rows, columns, tile_bytes.value)

    return ExpertLayout(
        one(gate, intermediate, width) if gate else None, one(up, intermediate, width), one(down, width, intermediate)
    )


def pack(definition: LayerDefinition, config: LayerConfig, experts: Iterable[int]) -> PackedExperts:
    _fill(packed := config.allocate(experts), packed.experts, definition, config)
    return packed


def records(definition: LayerDefinition, config: LayerConfig) -> Iterator[int]:
    """Packs one expert after another as a single slice, each over the last, and yields its address."""
    packed = PackedExperts(config.layout, [0], {None: 1})
    for expert in range(definition.experts):
        ctypes.memset(packed.banks[0].address, 0, packed.expert_bytes)
        _fill(packed, [expert], definition, config)
        yield packed.banks[0].address


def _fill(packed: PackedExperts, experts: Iterable[int], definition: LayerDefinition, config: LayerConfig) -> None:
    api, threads = runtime.on_cores(config.options.cores), config.options.thread_count
    native, kernels = to_native(packed), [runtime.codec_kernels(config.tier, codec) for codec in config.codecs]
    for slot, expert in enumerate(experts):
        for role, weight in enumerate(definition.projections):
            if weight:
                matrix = weight._expert(expert)
                source = api.Source(*map(plane, (matrix.data, matrix.scale, matrix.zero_point)))
                bias = None if matrix.bias is None else matrix.bias.data_ptr()
                api.moe_pack(native, slot, role, kernels[role], threads, source, bias, matrix.global_scale)
                if definition.inspect:
                    definition.inspect(("gate", "up", "down")[role], expert, weight._format, matrix)


def to_native(packed: PackedExperts) -> Any:
    """The structure through which every runtime sees them. The caller keeps both alive."""
    api, count = loading.api(libraries.RUNTIME), len(packed.slices)
    slices = (
        (bank.address, each.expert_bytes, each.parts, bank.size, starts)
        for bank, each, starts in zip(packed.banks, packed.slices, packed.starts, strict=True)
    )
    layouts = (_layout_fields(p.encoding, p.rows, p.columns) if p else () for p in packed.layout.projections)
    return api.PackedExperts(
        (api.PackedSlice * count)(*slices), count, len(packed.experts), tuple(layouts), packed.cache
    )


def _layout_fields(encoding: Encoding, rows: int, columns: int) -> tuple[object, ...]:
    scale_type = DTYPES.index(encoding.scale_dtype) if encoding.scale_dtype in DTYPES else 0
    return rows, columns, encoding.block_columns(columns), scale_type, codebook(encoding.codec)


def plane(matrix: torch.Tensor | None) -> tuple[int, ...]:
    """The fields of a Plane. The caller keeps the tensor alive."""
    return () if matrix is None else (matrix.data_ptr(), matrix.stride(0) * matrix.element_size())


@functools.cache  # which also keeps it alive for the kernels
def codebook(codec: Codec) -> bytes | None:
    return codec.codebook() if codec.codebook else None
