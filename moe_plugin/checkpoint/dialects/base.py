"""A dialect is one way in which checkpoints store a matrix. The planner and both engines ask the same object."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

from moe_plugin.core.weight import Weight
from moe_plugin.util.rounding import ceil_div

Tensors = Mapping[str, torch.Tensor]  # by suffix, such as weight_scale

ALL = 0  # as the size of a block, it means all of a matrix's rows or columns
GROUP_INDICES = ("weight_g_idx", "g_idx")
ZERO_POINTS = ("weight_zero_point", "qzeros")
# Checkpoints hold these for the engines' own kernels, or to repeat what is known.
UNREAD = ("input_scale", "input_scale_2", "input_global_scale", "input_zero_point", "weight_shape", *GROUP_INDICES)


@dataclass(frozen=True)
class Stored:
    """One tensor of a matrix, with the block of weights that each of its elements stands for."""

    dtype: torch.dtype  # of a float tensor, the usual one; loading keeps the checkpoint's own
    rows: int = 1
    columns: int = 1
    alias: str | None = None  # another suffix, which some checkpoints or some engines' models give it
    is_read: bool = True

    def shape(self, rows: int, columns: int) -> list[int]:
        """Return how many elements it has down and across, for a matrix of that size."""
        blocks = ((rows, self.rows), (columns, self.columns))
        return [1 if block == ALL else ceil_div(size, block) for size, block in blocks]


ONE_FLOAT = Stored(torch.float32, ALL, ALL)


def contradiction(suffix: str, tensor: torch.Tensor) -> str | None:
    """Return how a tensor that is not read contradicts the config, or None if it does not."""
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
    """How one module's matrix is stored. Its fields are the checkpoint's rules for that module.

    A subclass in `dialects/` is found with no registration.
    """

    title: ClassVar[str]
    rows_last: ClassVar[bool] = False  # its tensors are [K, N]
    scales_divide: ClassVar[bool] = False  # the codes are divided by their scales, and not multiplied

    @classmethod
    @abstractmethod
    def of(cls, scheme: Mapping[str, Any]) -> Self | None:
        """Return the dialect of a scheme, or None if it is of another. `rules/schemes.py` says what a scheme holds."""

    @property
    @abstractmethod
    def format(self) -> str:
        """The name of the format that its matrices are packed in."""

    @property
    @abstractmethod
    def tensors(self) -> Mapping[str, Stored]:
        """The tensors that a matrix is stored in, by suffix. The one with its codes comes first."""

    @abstractmethod
    def read(self, tensors: Tensors, columns: int, bias: torch.Tensor | None) -> Weight:
        """Return the weight that these tensors hold. Their first dimension is the experts, and they may be meta."""

    def own_suffix(self, spelling: str) -> str:
        """Return this dialect's suffix for one that may be an alias."""
        return next((suffix for suffix, stored in self.tensors.items() if stored.alias == spelling), spelling)

    def for_share(self, rows: int, columns: int) -> Self:
        """Return the dialect of one rank's part of a matrix, when tensor parallelism leaves it that size."""
        return self

    def refusal(self, columns: int) -> str | None:
        """Return why experts with that many columns cannot be served, with the remedy, or None if they can."""
        return None

    def source_bytes(self, rows: int, columns: int) -> int:
        """Return the size of a matrix in the checkpoint."""
        return sum(math.prod(stored.shape(rows, columns)) * stored.dtype.itemsize for stored in self.tensors.values())

    def packed_bytes(self, rows: int, columns: int) -> int:
        """Return the size of a matrix once it is packed."""
        return self.source_bytes(rows, columns)

    @property
    def unit(self) -> int:
        """The number at whose multiples ranks can divide the intermediate size."""
        sizes = (size for stored in self.tensors.values() for size in (stored.rows, stored.columns))
        return math.lcm(*(size for size in sizes if size != ALL))

    def declare(self, experts: int, rows: int, columns: int, copies: int = 0) -> dict[str, torch.Tensor]:
        """Return meta tensors for a projection, or for `copies` of it in a row, as engines hold gate and up."""
        declared = {}
        for suffix, stored in self.tensors.items():
            down, across = stored.shape(rows, columns)
            if stored.rows != ALL:
                shape = [max(copies, 1) * down, across]
            elif copies:  # it is one number for each matrix
                shape = [copies]
            else:
                shape = []
            if self.rows_last:
                shape.reverse()
            declared[suffix] = torch.empty(experts, *shape, dtype=stored.dtype, device="meta")
        return declared
