"""Adds up what is needed of one kind of memory, and shares a budget among layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moe_plugin.util.log import format_bytes

Needs = Mapping[str, int]  # bytes, by what they are for


@dataclass(frozen=True)
class Budget:
    """The bytes that are available, and those that are needed. It prints as a subtraction."""

    available: int
    needs: Needs

    @property
    def needed(self) -> int:
        return sum(self.needs.values())

    @property
    def left(self) -> int:
        return max(self.available - self.needed, 0)

    @property
    def short(self) -> int:
        """The bytes that are lacking."""
        return max(self.needed - self.available, 0)

    def __str__(self) -> str:
        terms = "".join(f" - {format_bytes(size)} {name}" for name, size in self.needs.items() if size)
        result = f"{format_bytes(self.short)} too little" if self.short else format_bytes(self.left)
        return f"{format_bytes(self.available)}{terms} = {result}"


def spread(budget: int, sizes: Sequence[int], limits: Sequence[int]) -> list[int]:
    """Return how many experts each layer gets from a budget of bytes, when each gets one more in turn.

    By layer, `sizes` has the bytes of an expert, and `limits` the most experts that it can take.
    """
    counts = [0] * len(sizes)
    for level in range(max(limits)):
        if budget < min(sizes):
            break
        for index, (size, limit) in enumerate(zip(sizes, limits, strict=True)):
            if level < limit and size <= budget:
                counts[index] += 1
                budget -= size
    return counts
