"""Finds the layers of a store that release 0.1.0 packed from a wrong reading of their checkpoint.

Where it took the wrong dialect, the layer's recipe shows that. These are the faults that a recipe does not show.
"""

import mmap
from collections.abc import Sequence

import numpy as np

from moe_plugin.backends.cpu.selection import reconfigure
from moe_plugin.checkpoint import names
from moe_plugin.checkpoint.dialects.gptq import Gptq
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.tensors import CheckpointTensors
from moe_plugin.core.formats import TILE_ROWS
from moe_plugin.serving.layer_stages import DeclaredLayer
from moe_plugin.storage.layout import PAGE_BYTES
from moe_plugin.storage.matrix import MatrixLayout, PackedRows
from moe_plugin.storage.store.layer_file import LayerFile, UnusableError
from moe_plugin.util.rounding import ceil_div

READ_RIGHTLY = "+"  # ends the recipe of a layer that a later release has packed


class MisreadLayers:
    """Checks stored layers against the checkpoint that they were packed from."""

    def __init__(self, location: Location) -> None:
        self._tensors = CheckpointTensors(location)

    def check(self, layer: DeclaredLayer, file: LayerFile, dialects: Sequence[object]) -> None:
        """Raise UnusableError if a file holds wrong numbers."""
        if file.description.recipe.endswith(READ_RIGHTLY) or not dialects:
            return
        if self._has_stale_copies(layer):
            raise UnusableError("may have been packed from stale copies of its tensors")
        by_projection = (dialects[0], dialects[-2], dialects[-1])  # gate and up may share one
        suspects = [index for index, dialect in enumerate(by_projection) if _is_v1_with_zero_points(dialect)]
        if not suspects:
            return
        # In the file, scales have the checkpoint's type, and not the declared one.
        layout = reconfigure(layer.config, file.description.encodings()).layout
        for index in suspects:
            projection = layout.projections[index]
            if projection and _has_borrowed(file, projection, layout.slices([1])[0].parts[index]):
                raise UnusableError("was packed with some of GPTQ's zero points one too low")

    def _has_stale_copies(self, layer: DeclaredLayer) -> bool:
        number = names.layer(layer.shard.name)
        return any(
            names.experts_module(name) and names.layer(name) == number and self._tensors.copies_differ(name)
            for name in self._tensors.copies
        )


def _is_v1_with_zero_points(dialect: object) -> bool:
    return isinstance(dialect, Gptq) and dialect.has_zero_points and dialect.zero_point_offset == 1


def _has_borrowed(file: LayerFile, projection: MatrixLayout, part: PackedRows) -> bool:
    """Return whether a zero point is 0 in a row that is not the last of its word, which left the next row's wrong."""
    bits = 4 if projection.encoding.format.name == "int4" else 8
    rows_in_a_word = 32 // bits
    tiles = ceil_div(projection.rows, TILE_ROWS)
    rows = np.arange(tiles * TILE_ROWS).reshape(tiles, 1, TILE_ROWS)
    can_borrow = (rows % rows_in_a_word < rows_in_a_word - 1) & (rows < projection.rows)
    fields = _zero_point_fields(projection, bits)
    with mmap.mmap(file.descriptor, 0, prot=mmap.PROT_READ) as mapped:
        for expert in range(file.experts):
            start = PAGE_BYTES + expert * file.record_bytes + part.tiles_offset
            packed = np.frombuffer(mapped[start : start + tiles * part.tile_bytes], np.uint8)
            zero_points = packed.reshape(tiles, -1, TILE_ROWS)[:, fields]
            if np.any((zero_points == 0) & can_borrow):
                return True
    return False


def _zero_point_fields(projection: MatrixLayout, bits: int) -> np.ndarray:
    """Return where each group's zero point lies among a row's packed bytes, as `csrc/formats` laid them out.

    A block has its groups' scales, then their zero points, and then their codes.
    """
    encoding = projection.encoding
    assert encoding.block and encoding.scale_dtype
    groups_in_a_block = 2 if encoding.is_narrow else 1
    scale_bytes = groups_in_a_block * encoding.scale_dtype.itemsize
    block_bytes = scale_bytes + groups_in_a_block * (1 + encoding.block[1] * bits // 8)
    blocks, places = np.divmod(np.arange(projection.columns // encoding.block[1]), groups_in_a_block)
    return blocks * block_bytes + scale_bytes + places
