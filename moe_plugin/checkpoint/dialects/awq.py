"""AWQ: transposed, with the codes of eight rows in each word, in an order of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from moe_plugin.checkpoint import bit_packing
from moe_plugin.checkpoint.dialect import Stored, Tensors
from moe_plugin.checkpoint.grouped import GroupedIntegers
from moe_plugin.core.weight import Weight


@dataclass(frozen=True)
class Awq(GroupedIntegers):
    title, rows_last = "AWQ", True

    @classmethod
    def of(cls, scheme: Mapping[str, Any]) -> Self | None:
        if "awq" not in scheme["quant_method"] or str(scheme.get("version") or "gemm").lower() != "gemm":
            return None
        is_known = scheme["bits"] in (4, 8) and scheme.get("zero_point", True)
        return cls(scheme["bits"], scheme["group_size"], has_zero_points=True) if is_known else None

    @property
    def tensors(self) -> Mapping[str, Stored]:
        return {"qweight": Stored(torch.int32, 32 // self.bits, 1), "scales": self.scale, "qzeros": self.zero_points}

    def read(self, tensors: Tensors, columns: int, bias: torch.Tensor | None) -> Weight:
        return self.weight(_to_rows(tensors["qweight"]), tensors["scales"].mT, _unpack(tensors["qzeros"]).mT, bias)


def _unpack(words: torch.Tensor) -> torch.Tensor:
    """AWQ keeps the even ones of eight codes in a word's low half, and the odd ones in its high half."""
    return bit_packing.unpack_words(words).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)


def _to_rows(qweight: torch.Tensor) -> torch.Tensor:
    """`[E, K, N / 8]`, with eight rows to a word, to `[E, N, K / 8]`, with eight columns to a word."""
    experts, columns, row_words = qweight.shape
    rows = torch.empty(experts, 8 * row_words, columns // 8, dtype=torch.int32, device=qweight.device)
    for source, out in zip(qweight, rows, strict=True) if not qweight.is_meta else ():
        # Eight words hold an 8 x 8 matrix of nibbles. Three rounds of swaps transpose it.
        words = source.unflatten(0, (-1, 8)).transpose(0, 1).clone(memory_format=torch.contiguous_format)
        for span, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
            low, high = words.unflatten(0, (-1, 2, span)).unbind(1)
            swap = (low >> 4 * span).bitwise_xor_(high).bitwise_and_(mask)
            high ^= swap
            low ^= swap.bitwise_left_shift_(4 * span)
        out.view(row_words, 4, 2, -1).copy_(words.unflatten(0, (2, 4)).permute(3, 1, 0, 2))
    return rows
