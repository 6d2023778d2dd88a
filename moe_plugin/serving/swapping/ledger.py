"""Tracks what swaps have really saved the CPU and what they cost it, since a forecast can be wrong.

Both are counted in reads of one expert.
"""

import numpy as np

from moe_plugin.backends.gpu.uploads import VACANT
from moe_plugin.serving.swapping.policy import PAYBACK_STEPS, ROUTES_PER_READ

ALLOWANCE = 0.01  # of the CPU's work, which may be spent in any case, or nothing would find out that swaps pay again


class Ledger:
    """Two balances, which both start at a credit and never exceed it. Uploads go on while both are above zero.

    The recent one compares the placement with the fading mean of the earlier ones, so a swap earns for about
    PAYBACK_STEPS, and old gains pay for no new churn. The overall one compares it with the first placement, and books
    losses too, so moving costs at most the credit and the allowance more than never moving would.
    """

    def __init__(self, is_held: np.ndarray, credit: float) -> None:
        """Start from a placement, which says by layer and expert whether the GPU holds it."""
        self._first_held = is_held.copy()
        self._lately_held = is_held.astype(np.float32)
        self._credit = self._recent = self._overall = credit

    def earn(self, routes: np.ndarray, is_held: np.ndarray, steps: int) -> None:
        """Book the routes of that many steps, which ran under that placement."""
        counts = routes.astype(np.float32)
        reads = np.minimum(counts, steps) + counts / ROUTES_PER_READ
        on_cpu = float(np.where(is_held, 0, reads).sum())
        changes = is_held - self._lately_held
        # A recent loss is not booked, since the debt would keep the very placement that causes it.
        saved_lately = max(float((reads * changes).sum()), 0)
        saved_overall = float(np.where(self._first_held, 0, reads).sum()) - on_cpu
        self._recent = min(self._recent + saved_lately + ALLOWANCE * on_cpu, self._credit)
        self._overall = min(self._overall + saved_overall + ALLOWANCE * on_cpu, self._credit)
        self._lately_held += changes * (steps / PAYBACK_STEPS) + 1e-12  # which keeps it from becoming subnormal

    def spend(self, cost: float) -> None:
        self._recent -= cost
        self._overall -= cost

    @property
    def allows_none(self) -> bool:
        """Whether `allows` would refuse every swap."""
        return self._recent <= 0 < self._overall

    def allows(self, layer: int, expert: int, evicted: int) -> bool:
        """Return whether an expert may replace another on the GPU.

        In overall debt, only swaps that lead back to the first placement are allowed, since those end the losses.
        """
        if self._overall > 0:
            return self._recent > 0
        return bool(self._first_held[layer, expert] and (evicted == VACANT or not self._first_held[layer, evicted]))
