"""What the formats share whose rows are runs of blocks, each with its own scales."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from moe_plugin.core.formats.description import Codec, Format, random_bytes


def halves_at(*offsets: int) -> tuple[tuple[int, int, int], ...]:
    """The `exponents` of a block whose scales are in fp16."""
    return tuple((offset, 2, 0x7C00) for offset in offsets)


FIRST_HALF = halves_at(0)


def block_format(
    name: str,
    codec: Codec,
    columns: int,
    size: int,
    decode_blocks: Callable[[np.ndarray], np.ndarray],
    row_scale: torch.dtype | None = None,
    exponents: tuple[tuple[int, int, int], ...] = FIRST_HALF,
) -> Format:
    """`decode_blocks` turns `[blocks, size]` bytes into their values. A `row_scale` comes before a row's blocks."""
    prefix = row_scale.itemsize if row_scale else 0

    def values_of(blocks: torch.Tensor) -> torch.Tensor:
        with np.errstate(all="ignore"):
            return torch.from_numpy(decode_blocks(blocks.reshape(-1, size).numpy())).double().reshape(-1, columns)

    def decode(data: torch.Tensor) -> torch.Tensor:
        values = values_of(data[:, prefix:]).reshape(len(data), -1)
        return values * data[:, :prefix].flatten().clone().view(row_scale)[:, None] if row_scale else values

    @functools.cache
    def typical_blocks() -> torch.Tensor:
        """Random bytes give scales of every magnitude, and NaN. Those in the middle are finite and alike."""
        blocks = random_bytes((4096, size), torch.Generator().manual_seed(0))
        return blocks[values_of(blocks).std(dim=1).argsort()[1984:2112]]

    def sample(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
        counts = (*shape[:-1], (shape[-1] - prefix) // size)
        rows = typical_blocks()[torch.randint(len(typical_blocks()), counts, generator=generator, device="cpu")]
        if not row_scale:
            return rows.flatten(-2)
        scales = 0.5 + torch.rand(*shape[:-1], 1, generator=generator, dtype=torch.float32, device="cpu")
        return torch.cat([scales.to(row_scale).view(torch.uint8), rows.flatten(-2)], dim=-1)

    return Format(
        name,
        codec,
        dtypes=(torch.uint8,),
        unit_columns=columns,
        unit_bytes=size,
        decode=decode,
        sample=sample,
        packed_columns=columns,
        row_prefix_bytes=prefix,
        exponents=() if row_scale else exponents,
    )


def fields(data: np.ndarray, bits: int, run: int = 1) -> np.ndarray:
    """Cuts bytes into fields. Each `run` of bytes gives the lowest fields of them all, then the next, and so on."""
    runs = data.reshape(len(data), -1, 1, run).astype(np.int16)
    return (runs >> np.arange(0, 8, bits, dtype=np.int16)[:, None] & (1 << bits) - 1).reshape(len(data), -1)


def leading_scale(blocks: np.ndarray) -> np.ndarray:
    return blocks[:, :2].copy().view(np.float16).astype(np.float64)
