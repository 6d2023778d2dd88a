"""What the Python side knows of a format. The codec that it names does the work."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

TILE_ROWS = 16
STEP_COLUMNS = 32


@dataclass(frozen=True)
class Codec:
    """The C++ struct that packs and decodes a format."""

    header: str  # relative to csrc/formats
    struct: str
    codebook: Callable[[], bytes] | None = None


@dataclass(frozen=True)
class Scales:
    """The separate `scale` tensor of a format."""

    dtypes: tuple[torch.dtype, ...]
    default_block: tuple[int, int]
    column_multiple: int | None = None  # if set, a block's width may be any multiple of this
    ragged: bool = False  # blocks may span rows and overhang the matrix, and scale rows may be padded
    decode: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.double


@dataclass(frozen=True)
class Format:
    """One way of storing weights: its sizes, its reference decoder and its codecs."""

    name: str
    codec: Codec
    dtypes: tuple[torch.dtype, ...]  # of `data`; the first is the usual one
    unit_columns: int  # a stored row is its prefix, and a whole number of units
    unit_bytes: int
    decode: Callable[[torch.Tensor], torch.Tensor]  # rows of bytes to float64, before any scale and zero point
    sample: Callable[[tuple[int, ...], torch.Generator], torch.Tensor]  # random valid bytes of this shape
    scales: Scales | None = None
    packed_columns: int | None = None  # of the codec's block, where that is not the scale's block or the whole row
    multiplies_floats: bool = False  # its codec is a float codec
    default_zero_point: int = 0
    zero_point_codec: Codec | None = None
    tile_scale_codec: Codec | None = None  # for blocks of several rows
    narrow_codecs: tuple[Codec, ...] = ()  # for blocks that end within a step: without zero points, and with them
    recoded_codec: Codec | None = None  # which holds the same values in more bytes, and decodes them faster
    recoded_unit_bytes: int = 0
    row_prefix_bytes: int = 0  # a scale for the whole row, which any run of its units needs too
    # Where a block's own scales are: the offset and width in bytes of a field, and the bits that mark NaN or infinity.
    exponents: tuple[tuple[int, int, int], ...] = ()

    @property
    def codecs(self) -> list[Codec]:
        """All of the format's codecs but the recoded one."""
        return list(filter(None, (self.codec, self.zero_point_codec, self.tile_scale_codec, *self.narrow_codecs)))

    def row_bytes(self, columns: int) -> int:
        return self.row_prefix_bytes + columns // self.unit_columns * self.unit_bytes


def random_bytes(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator, device="cpu")


def unpack_nibbles(data: torch.Tensor) -> torch.Tensor:
    """Return the two 4-bit codes of each byte, the low one first."""
    return torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)
