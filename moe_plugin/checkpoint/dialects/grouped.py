"""What the dialects of integers share: unsigned codes in 32-bit words, with a scale for each group of columns."""

import math
from dataclasses import dataclass

import torch

from moe_plugin.checkpoint.dialects import bit_packing
from moe_plugin.checkpoint.dialects.base import ALL, Dialect, Stored
from moe_plugin.core.weight import Weight

_GROUP_MULTIPLE = 16


@dataclass(frozen=True)
class GroupedIntegers(Dialect):
    """The base of GPTQ, AWQ and compressed-tensors' packed integers."""

    bits: int
    group: int  # ALL, or in configs -1, for a whole row
    has_zero_points: bool
    is_activation_ordered: bool = False

    @property
    def format(self) -> str:
        return f"int{self.bits}"

    @property
    def scale(self) -> Stored:
        return Stored(torch.bfloat16, 1, max(self.group, ALL))

    @property
    def zero_points(self) -> Stored:
        return Stored(torch.int32, 32 // self.bits, self.scale.columns, is_read=self.has_zero_points)

    def refusal(self, columns: int) -> str | None:
        if self.is_activation_ordered and self.group > 0:
            return (
                "activation-ordered GPTQ (desc_act or actorder=group) is not supported, because its groups are not "
                "runs of columns. Use a checkpoint made with desc_act=false or actorder=weight."
            )
        if self._block(columns) % _GROUP_MULTIPLE:
            return (
                f"rows of {columns} columns in groups of {self.scale.columns or columns} have no format. Use a "
                f"checkpoint in which both are multiples of {_GROUP_MULTIPLE}."
            )
        return None

    def packed_bytes(self, rows: int, columns: int) -> int:
        blocks = columns // self._block(columns)
        scale_bytes = 3 if self.has_zero_points else 2  # for each block, with its zero point
        return rows * (columns * self.bits // 8 + blocks * scale_bytes)

    def _block(self, columns: int) -> int:
        """Return the number of columns that share a scale once they are packed.

        Where a row's last group is short, every group is cut into blocks of one size, which repeat its scale.
        """
        return math.gcd(self.scale.columns, columns)

    def weight(
        self, words: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor | None, bias: torch.Tensor | None
    ) -> Weight:
        """Return the weight that these codes, scales and zero points make.

        `words` is `[E, N, words]`, with codes from the lowest bits up. The other two are `[E, N, groups]`.
        """
        columns = words.shape[2] * 32 // self.bits
        block = self._block(columns)
        if block < self.group:
            group_of_block = torch.arange(0, columns, block, device="cpu") // self.group
            scale = scale[..., group_of_block]
            zero_point = None if zero_point is None else zero_point[..., group_of_block]
        data = words if self.bits == 4 else bit_packing.signed_bytes(words)
        return Weight(self.format, data, scale, block=(1, block), zero_point=zero_point, bias=bias)
