"""The sums of one kind of memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moe_plugin.util.log import format_bytes

Needs = Mapping[str, int]  # bytes, by what they are for


@dataclass(frozen=True)
class Budget:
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
        return max(self.needed - self.available, 0)

    def __str__(self) -> str:
        terms = "".join(f" - {format_bytes(size)} {name}" for name, size in self.needs.items() if size)
        result = f"{format_bytes(self.short)} too little" if self.short else format_bytes(self.left)
        return f"{format_bytes(self.available)}{terms} = {result}"


def spread(budget: int, sizes: Sequence[int], limits: Sequence[int]) -> list[int]:
    """Spends a budget of bytes on experts, giving each layer one more in turn. Returns the counts."""
    counts = [0] * len(sizes)
    for level in range(max(limits)):
        if budget < min(sizes):
            break
        for index, (size, limit) in enumerate(zip(sizes, limits, strict=True)):
            if level < limit and size <= budget:
                counts[index] += 1
                budget -= size
    return counts
