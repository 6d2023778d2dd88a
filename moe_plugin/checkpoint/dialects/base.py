"""A dialect is one way in which checkpoints store a matrix. The planner and both engines ask the same object."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

from moe_plugin.core.weight import Weight

Tensors = Mapping[str, torch.Tensor]  # by suffix, such as weight_scale

ALL = 0  # rows or columns
# Checkpoints hold these for the engines' own kernels, or to repeat what is known.
UNREAD: tuple[str, ...] = ("input_scale", "input_scale_2", "input_global_scale", "input_zero_point")
GROUP_INDICES = ("weight_g_idx", "g_idx")
ZERO_POINTS = ("weight_zero_point", "qzeros")
UNREAD += ("weight_shape", *GROUP_INDICES)


@dataclass(frozen=True)
class Stored:
    """One tensor of a matrix, with the block of weights that each of its elements stands for."""

    dtype: torch.dtype  # of a float tensor, the usual one; loading keeps the checkpoint's own
    rows: int = 1
    columns: int = 1
    alias: str | None = None  # another suffix, which some checkpoints or some engines' models give it
    is_read: bool = True

    def shape(self, rows: int, columns: int) -> list[int]:
        blocks = ((rows, self.rows), (columns, self.columns))
        return [1 if block == ALL else -(-size // block) for size, block in blocks]


ONE_FLOAT = Stored(torch.float32, ALL, ALL)


def contradiction(suffix: str, tensor: torch.Tensor) -> str | None:
    """Return what a tensor that is not read says against the config, which says that it is not needed."""
    if suffix in GROUP_INDICES and (tensor[..., 1:] < tensor[..., :-1]).any():
        return f"its {suffix} shows activation ordering, which its config does not state and no kernel has"
    if suffix in ZERO_POINTS and tensor.numel() and (tensor != tensor.flatten()[0]).any():
        return f"its {suffix} holds zero points, though its config says that it is symmetric"
    return None


def without_block_axes(tensor: torch.Tensor) -> torch.Tensor:
    """Return ModelOpt's scales of blocks, which are `[down, 1, across, 1]`, as a matrix, and any other as it is."""
    has_block_axes = tensor.dim() == 4 and tensor.shape[1] == tensor.shape[3] == 1
    return tensor[:, 0, :, 0] if has_block_axes else tensor


@dataclass(frozen=True)
class Dialect(ABC):
    """A subclass in `dialects/` is found by itself. Its fields are the checkpoint's rules for one module."""

    title: ClassVar[str]
    rows_last: ClassVar[bool] = False  # its tensors are [K, N]
    scales_divide: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def of(cls, scheme: Mapping[str, Any]) -> Self | None:
        """Returns None unless the scheme is in this dialect. `quantization.py` says what a scheme holds."""

    @property
    @abstractmethod
    def format(self) -> str: ...

    @property
    @abstractmethod
    def tensors(self) -> Mapping[str, Stored]:
        """Describes each tensor that a matrix is stored in, by its suffix."""

    @abstractmethod
    def read(self, tensors: Tensors, columns: int, bias: torch.Tensor | None) -> Weight:
        """The tensors have experts as their first dimension, and may be on the meta device."""

    def own_suffix(self, spelling: str) -> str:
        return next((own for own, each in self.tensors.items() if each.alias == spelling), spelling)

    def for_share(self, rows: int, columns: int) -> Self:
        """Return the dialect of one rank's part of a matrix, when tensor parallelism leaves it that size."""
        return self

    def refusal(self, columns: int) -> str | None:
        """Why experts with that many columns cannot be served, and the remedy."""
        return None

    def source_bytes(self, rows: int, columns: int) -> int:
        return sum(math.prod(each.shape(rows, columns)) * each.dtype.itemsize for each in self.tensors.values())

    def packed_bytes(self, rows: int, columns: int) -> int:
        return self.source_bytes(rows, columns)

    @property
    def unit(self) -> int:
        """Ranks can divide the intermediate size only at multiples of this."""
        return math.lcm(*(size for each in self.tensors.values() for size in (each.rows, each.columns) if size != ALL))

    def declare(self, experts: int, rows: int, columns: int, copies: int = 0) -> dict[str, torch.Tensor]:
        """Meta tensors for a projection, or for `copies` of it one after another, as engines hold gate and up."""
        declared = {}
        for suffix, stored in self.tensors.items():
            down, across = stored.shape(rows, columns)
            shape = [max(copies, 1) * down, across] if stored.rows != ALL else [copies] if copies else []
            shape = shape[::-1] if self.rows_last else shape
            declared[suffix] = torch.empty(experts, *shape, dtype=stored.dtype, device="meta")
        return declared
