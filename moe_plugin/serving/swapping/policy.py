"""Chooses the swaps that are worth their cost.

Gains and costs are both in reads of one expert from RAM, which is what limits the CPU's speed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from moe_plugin.backends.gpu.uploads import VACANT
from moe_plugin.serving.swapping.forecast import RouteRates

PAYBACK_STEPS = 64  # within which a swap must save more than it costs
MARGIN = 1.0  # standard deviations of the counts' noise by which an expert must lead, or swaps would chase that noise
ROUTES_PER_READ = 16  # whose arithmetic takes the CPU as long as reading their expert


class Swap(NamedTuple):
    """An expert to upload, and the GPU's slot that it goes to."""

    layer: int
    expert: int
    slot: int


def propose(rates: RouteRates, slots: np.ndarray, is_open: np.ndarray, costs: np.ndarray) -> Iterator[Swap]:
    """Return the swaps that pay, the best first. No expert and no slot is in two of them.

    By layer, `slots` has the expert that is in each or on its way there, `is_open` whether that may be replaced, and
    `costs` what a swap costs.
    """
    layers = np.arange(len(slots))[:, None]
    is_filled = slots != VACANT
    on_gpu = np.where(is_filled, rates.routes[layers, slots], 0)  # by layer and slot
    on_cpu = rates.routes.copy()  # by layer and expert
    on_cpu[is_filled.nonzero()[0], slots[is_filled]] = 0
    # The CPU's busiest expert is paired with the GPU's idlest, the second with the second, and so on.
    worst = np.where(is_open, on_gpu, np.inf).argsort(1)
    best = (-on_cpu).argsort(1)[:, : slots.shape[1]]
    gained = on_cpu[layers, best]
    lost = on_gpu[layers, worst]
    gains = PAYBACK_STEPS * (_reads(gained) - _reads(lost)) - costs[:, None]
    is_sure = gained - lost > MARGIN * np.sqrt(rates.noise * (gained + lost))
    rows, ranks = ((gains > 0) & is_sure & is_open[layers, worst]).nonzero()
    order = (-gains[rows, ranks]).argsort()
    rows = rows[order]
    ranks = ranks[order]
    return map(Swap, rows.tolist(), best[rows, ranks].tolist(), worst[rows, ranks].tolist())


def _reads(routes: np.ndarray) -> np.ndarray:
    """Return what an expert costs the CPU in a step. It is read once, however many of the step's tokens use it."""
    return 1 - np.exp(-routes) + routes / ROUTES_PER_READ
