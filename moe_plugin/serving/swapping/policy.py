"""Which experts deserve the GPU. It is arithmetic on counts, and nothing else."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# A score halves while the layer's average expert gets this many routes. So a model with more experts, whose counts
# are noisier, remembers more tokens.
HALF_LIFE = 24.0
# An expert must lead by this many standard deviations of the counts' noise, or steady traffic would keep swapping.
MARGIN = 1.0


class Swap(NamedTuple):
    layer: int
    expert: int
    evicted: int


class Policy:
    def __init__(self, experts: Sequence[int]) -> None:
        """Takes the number of experts in each layer."""
        self._experts = np.array(experts)
        self._scores = np.zeros((len(experts), max(experts)))

    def observe(self, routes: Sequence[np.ndarray]) -> None:
        """Takes each layer's counts of routes to each expert, since the last call."""
        new = np.zeros_like(self._scores)
        for row, counts in zip(new, routes, strict=True):
            row[: len(counts)] = counts
        halvings = np.maximum(new.sum(1) / self._experts / HALF_LIFE, 1e-9)[:, None]
        kept = 0.5**halvings
        # As if the routes had come one by one, so that a long prompt is forgotten as soon as a short one.
        self._scores = self._scores * kept + new * (1 - kept) / (halvings * np.log(2))

    def propose(self, held: Sequence[Sequence[int]], most: int) -> list[Swap]:
        """Returns swaps, the best first. No expert is in two of them."""
        is_held = np.zeros(self._scores.shape, bool)
        for row, experts in zip(is_held, held, strict=True):
            row[list(experts)] = True
        outside, inside = np.where(is_held, 0, self._scores), np.where(is_held, self._scores, np.inf)
        layers = np.arange(len(held))
        best, worst, swaps = outside.argmax(1), inside.argmin(1), list[Swap]()
        while len(swaps) < most:
            gained, lost = outside[layers, best], inside[layers, worst]
            gains = np.where(gained - lost > MARGIN * np.sqrt(gained + lost + 1), gained - lost, 0)
            if not gains[layer := int(gains.argmax())]:
                break
            swaps.append(Swap(layer, int(best[layer]), int(worst[layer])))
            outside[layer, best[layer]], inside[layer, worst[layer]] = 0, np.inf
            best[layer], worst[layer] = outside[layer].argmax(), inside[layer].argmin()
        return swaps
