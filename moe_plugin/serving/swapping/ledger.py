"""What swaps have really saved the CPU, less what they cost it, in reads of one expert. A forecast can be fooled."""

import numpy as np

from moe_plugin.serving.swapping.policy import PAYBACK_STEPS, ROUTES_PER_READ

ALLOWANCE = 0.01  # of the CPU's work, which may be spent in any case, or nothing would find out that swaps pay again


class Ledger:
    def __init__(self, is_held: np.ndarray, credit: float) -> None:
        """Takes the placement, by layer and expert. The balance starts at the credit, and never exceeds it."""
        self._was_held, self._credit = is_held.astype(np.float32), credit
        self.balance = credit

    def earn(self, routes: np.ndarray, is_held: np.ndarray, steps: int) -> None:
        """Compares the placement with the fading mean of the earlier ones, so a swap earns for about PAYBACK_STEPS."""
        counts, changes = routes.astype(np.float32), is_held - self._was_held
        reads = np.minimum(counts, steps) + counts / ROUTES_PER_READ
        saved, on_cpu = float((reads * changes).sum()), float((reads * ~is_held).sum())
        # A loss is not booked, since the debt would keep the very placement that causes it.
        self.balance = min(self.balance + max(saved, 0) + ALLOWANCE * on_cpu, self._credit)
        self._was_held += changes * (steps / PAYBACK_STEPS) + 1e-12  # which keeps it from becoming subnormal
