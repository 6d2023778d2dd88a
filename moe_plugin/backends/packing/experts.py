"""Lays out and packs a layer's experts, one matrix at a time."""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from moe_plugin.backends.base import LayerConfig, Options
from moe_plugin.backends.native import libraries
from moe_plugin.backends.packing.matrix import MatrixPacker, lay_out_matrix, layout_fields
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.weight import Encoding
from moe_plugin.host.tiers import Tier
from moe_plugin.jit import loading
from moe_plugin.jit.c_api import array
from moe_plugin.storage.layout import ExpertLayout
from moe_plugin.storage.packed import PackedExperts

_PROJECTIONS = ("gate", "up", "down")


def describe(definition: LayerDefinition, tier: Tier, options: Options) -> LayerConfig:
    """Return a layer's config, with its packed layout. Only shapes and formats are read, so meta tensors will do."""
    _, intermediate, width = definition.up._shape
    layout = lay_out(definition.encodings, intermediate, width, tier)
    return LayerConfig(layout, definition.experts, definition.activation, definition.weight_on_input, tier, options)


def lay_out(encodings: Sequence[Encoding | None], intermediate: int, width: int, tier: Tier) -> ExpertLayout:
    """Return the layout of experts whose gate, up and down have these encodings."""
    loading.load(libraries.needed_for(tier, (encoding.codec for encoding in encodings if encoding)))  # all at once
    gate, up, down = encodings
    assert up and down
    return ExpertLayout(
        gate=lay_out_matrix(gate, intermediate, width, tier) if gate else None,
        up=lay_out_matrix(up, intermediate, width, tier),
        down=lay_out_matrix(down, width, intermediate, tier),
    )


def pack(definition: LayerDefinition, config: LayerConfig, experts: Iterable[int]) -> PackedExperts:
    """Return these experts, packed into new memory."""
    packed = config.allocate(experts)
    _fill(packed, packed.experts, definition, config)
    return packed


def records(definition: LayerDefinition, config: LayerConfig) -> Iterator[int]:
    """Yield the address of each expert, packed as a single slice. Each overwrites the one before it."""
    packed = PackedExperts(config.layout, [0], {None: 1})
    for expert in range(definition.experts):
        ctypes.memset(packed.banks[0].address, 0, packed.expert_bytes)
        _fill(packed, [expert], definition, config)
        yield packed.banks[0].address


def _fill(packed: PackedExperts, experts: Iterable[int], definition: LayerDefinition, config: LayerConfig) -> None:
    packers = [
        (_PROJECTIONS[role], weight, MatrixPacker(packed.matrix(role), config.tier, config.options))
        for role, weight in enumerate(definition.projections)
        if weight
    ]
    for slot, expert in enumerate(experts):
        for name, weight, packer in packers:
            matrix = weight._expert(expert)
            packer.pack(matrix, slot)
            if definition.inspect:
                definition.inspect(name, expert, weight._format, matrix)


def to_native(packed: PackedExperts) -> Any:
    """Return the structure through which every runtime sees packed experts. The caller keeps both alive."""
    api = loading.api(libraries.RUNTIME)
    slices = [
        (bank.address, piece.expert_bytes, piece.parts, bank.size, starts)
        for bank, piece, starts in zip(packed.banks, packed.slices, packed.starts, strict=True)
    ]
    layouts = tuple(
        layout_fields(matrix.encoding, matrix.rows, matrix.columns) if matrix else ()
        for matrix in packed.layout.projections
    )
    return api.PackedExperts(array(api.PackedSlice, slices), len(slices), len(packed.experts), layouts, packed.cache)
