"""Helpers for the formats whose rows are runs of blocks, each with its own scales."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from moe_plugin.core.formats.description import Codec, Format, random_bytes


def halves_at(*offsets: int) -> tuple[tuple[int, int, int], ...]:
    """Return `Format.exponents` for a block that has fp16 scales at these offsets."""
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
    """Return a format whose blocks hold `columns` values in `size` bytes.

    `decode_blocks` turns `[blocks, size]` bytes into their values. With `row_scale`, each row starts with a scale of
    that type.
    """
    prefix = row_scale.itemsize if row_scale else 0

    def values_of(blocks: torch.Tensor) -> torch.Tensor:
        with np.errstate(all="ignore"):
            return torch.from_numpy(decode_blocks(blocks.reshape(-1, size).numpy())).double().reshape(-1, columns)

    def decode(data: torch.Tensor) -> torch.Tensor:
        values = values_of(data[:, prefix:]).reshape(len(data), -1)
        if not row_scale:
            return values
        scales = data[:, :prefix].flatten().clone().view(row_scale)
        return values * scales[:, None]

    @functools.cache
    def typical_blocks() -> torch.Tensor:
        """Return random blocks whose values are finite and of like size.

        Random bytes give scales of every magnitude, and NaN, so only the blocks around the median are kept.
        """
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
    """Return the fields of `bits` bits in each row of bytes.

    Each `run` of bytes gives the lowest field of every byte, then the next field of every byte, and so on.
    """
    runs = data.reshape(len(data), -1, 1, run).astype(np.int16)
    shifts = np.arange(0, 8, bits, dtype=np.int16)[:, None]
    mask = (1 << bits) - 1
    return (runs >> shifts & mask).reshape(len(data), -1)


def leading_scale(blocks: np.ndarray) -> np.ndarray:
    """Return the fp16 number at the start of each block."""
    return blocks[:, :2].copy().view(np.float16).astype(np.float64)
