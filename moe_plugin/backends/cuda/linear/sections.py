"""Where a linear layer's bytes lie on the GPU.

Matrices of one encoding make a section, which one launch serves. A section is their tiles, as the CPU packs them, then
each tile's place among the outputs, then the codec's codebook. An fp32 bias for all outputs follows the last section.
"""

import ctypes
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from moe_plugin.backends.base import Options
from moe_plugin.backends.cuda.device import CudaDevice
from moe_plugin.backends.packing.matrix import codebook, lay_out_matrix, pack_matrix
from moe_plugin.core.formats import TILE_ROWS
from moe_plugin.core.weight import Encoding, Weight
from moe_plugin.host.tiers import Tier
from moe_plugin.util.rounding import ceil_div, round_up

_ALIGNMENT = 128
_FLOAT_BYTES = 4


@dataclass
class Section:
    """The matrices of a layer that have one encoding. Offsets count from the start of the layer's bytes."""

    encoding: Encoding
    members: list[int]  # their indices among the layer's weights
    tile_bytes: int
    places: np.ndarray = field(repr=False)
    tiles_offset: int

    @property
    def places_offset(self) -> int:
        return self.tiles_offset + len(self.places) * self.tile_bytes

    @property
    def codebook_offset(self) -> int:
        return round_up(self.places_offset + self.places.nbytes, _ALIGNMENT)

    @property
    def end(self) -> int:
        return round_up(self.codebook_offset + len(codebook(self.encoding.codec) or b""), _ALIGNMENT)


class LinearLayout:
    """The sections of a layer. Only shapes and formats are read, so meta tensors will do."""

    def __init__(self, gpu: CudaDevice, weights: Sequence[Weight], tier: Tier) -> None:
        self._place_type = np.dtype(gpu.runtime.TilePlace)
        self._tier = tier
        self.inputs = weights[0]._shape[2]
        self._firsts = list(itertools.accumulate((weight._shape[1] for weight in weights), initial=0))
        self.outputs = self._firsts[-1]
        by_encoding: dict[Encoding, list[int]] = {}
        for index, weight in enumerate(weights):
            by_encoding.setdefault(dataclasses.replace(weight._encoding, has_bias=False), []).append(index)

        self.sections: list[Section] = []
        end = 0
        for encoding, members in by_encoding.items():
            tile_bytes = lay_out_matrix(encoding, TILE_ROWS, self.inputs, tier).tile_bytes
            places = np.concatenate([self._places_of(index) for index in members])
            self.sections.append(Section(encoding, members, tile_bytes, places, end))
            end = self.sections[-1].end
        has_bias = any(weight._encoding.has_bias for weight in weights)
        self.bias_offset = end if has_bias else None
        self.nbytes = end + (self.outputs * _FLOAT_BYTES if has_bias else 0)

    def _places_of(self, index: int) -> np.ndarray:
        first, end = self._firsts[index : index + 2]
        starts = np.arange(first, end, TILE_ROWS)
        places = np.zeros(len(starts), self._place_type)
        places["first_output"] = starts
        places["rows"] = np.minimum(end - starts, TILE_ROWS)
        return places

    def pack(self, weights: Sequence[Weight], options: Options, target: torch.Tensor) -> None:
        """Pack the weights into the layer's bytes, on any device, one matrix at a time."""
        for offset, source in self._pieces(weights, options):
            if source.size:
                target[offset : offset + source.nbytes].copy_(torch.from_numpy(source.view(np.uint8)))

    def _pieces(self, weights: Sequence[Weight], options: Options) -> Iterator[tuple[int, np.ndarray]]:
        """Yield offsets and what belongs there. Each array lasts only until the next is asked for."""
        bias = np.zeros(self.outputs, np.float32)
        for section in self.sections:
            tile = 0
            for index in section.members:
                packed = pack_matrix(weights[index], self._tier, options)
                for piece in packed.slices:
                    part = piece.part
                    tiles = ceil_div(part.rows, TILE_ROWS)
                    slot = np.ctypeslib.as_array((ctypes.c_uint8 * part.end).from_address(piece.bank))
                    yield section.tiles_offset + tile * section.tile_bytes, slot[part.tiles_offset : part.bias_offset]
                    floats = slot[part.bias_offset :].view(np.float32)
                    multiplier = floats[(part.multiplier_offset - part.bias_offset) // _FLOAT_BYTES]
                    section.places["multiplier"][tile : tile + tiles] = multiplier
                    if part.has_bias:
                        bias[self._firsts[index] + part.first_row :][: part.rows] = floats[: part.rows]
                    tile += tiles
            yield section.places_offset, section.places
            yield section.codebook_offset, np.frombuffer(bytearray(codebook(section.encoding.codec) or b""), np.uint8)
        if self.bias_offset is not None:
            yield self.bias_offset, bias
