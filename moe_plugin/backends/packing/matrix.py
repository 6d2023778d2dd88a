"""Lays out and packs one matrix, with its codec's library for the CPU."""

import functools
from ctypes import c_int64

import torch

from moe_plugin.backends.base import Options
from moe_plugin.backends.native import libraries, runtime
from moe_plugin.core.formats import Codec
from moe_plugin.core.weight import Encoding, SourceMatrix, Weight
from moe_plugin.host.tiers import Tier
from moe_plugin.jit import loading
from moe_plugin.jit.c_api import array
from moe_plugin.storage.matrix import MatrixLayout, PackedMatrix


def lay_out_matrix(encoding: Encoding, rows: int, columns: int, tier: Tier) -> MatrixLayout:
    """Return the layout of a packed matrix. Every tier gives the same."""
    api = loading.api(libraries.RUNTIME)
    layout = api.Layout(*layout_fields(encoding, rows, columns))
    tile_bytes = c_int64()
    api.moe_tile_bytes(runtime.codec_kernels(tier, encoding.codec), layout, tile_bytes)
    return MatrixLayout(encoding, rows, columns, tile_bytes.value)


class MatrixPacker:
    """Fills the slots of a packed matrix, which must be zeros."""

    def __init__(self, target: PackedMatrix, tier: Tier, options: Options) -> None:
        layout = target.layout
        self._api = runtime.on_cores(options.cores)
        self._layout = self._api.Layout(*layout_fields(layout.encoding, layout.rows, layout.columns))
        self._slices = array(self._api.MatrixSlice, target.slices)
        self._kernels = runtime.codec_kernels(tier, layout.encoding.codec)
        self._threads = options.thread_count

    def pack(self, matrix: SourceMatrix, slot: int) -> None:
        target = self._layout, self._slices, len(self._slices), slot
        source = self._api.Source(plane(matrix.data), plane(matrix.scale), plane(matrix.zero_point))
        bias = None if matrix.bias is None else matrix.bias.data_ptr()
        self._api.moe_pack(*target, self._kernels, self._threads, source, bias, matrix.global_scale)


def pack_matrix(weight: Weight, tier: Tier, options: Options) -> PackedMatrix:
    """Return a weight's only matrix, packed into new memory."""
    _, rows, columns = weight._shape
    packed = PackedMatrix.allocate(lay_out_matrix(weight._encoding, rows, columns, tier), options.cores.by_node)
    MatrixPacker(packed, tier, options).pack(weight._expert(0), slot=0)
    return packed


def layout_fields(encoding: Encoding, rows: int, columns: int) -> tuple[object, ...]:
    """Return the fields of a native Layout."""
    scale_type = loading.api(libraries.RUNTIME).dtypes.get(encoding.scale_dtype, 0)  # only scales of floats need one
    return rows, columns, encoding.block_columns(columns), scale_type, codebook(encoding.codec)


def plane(matrix: torch.Tensor | None) -> tuple[int, ...]:
    """Return the fields of a native Plane. The caller keeps the tensor alive."""
    return () if matrix is None else (matrix.data_ptr(), matrix.stride(0) * matrix.element_size())


@functools.cache  # which also keeps it alive for the kernels
def codebook(codec: Codec) -> bytes | None:
    """Return the table of values that a codec's kernels look up, if it has one."""
    return codec.codebook() if codec.codebook else None
