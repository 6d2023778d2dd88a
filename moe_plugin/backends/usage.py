"""What layers have done: their routes, the CPU's time and traffic, swaps, and reads of the store."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Self


@dataclasses.dataclass(frozen=True)
class Usage:
    """Counters of one or more layers. They can be added and subtracted."""

    cpu_routes: int = 0
    gpu_routes: int = 0
    streamed_routes: int = 0
    inactive_routes: int = 0
    cpu_nanoseconds: int = 0
    cpu_bytes: int = 0
    swaps: int = 0
    failed_swaps: int = 0
    missed_routes: int = 0  # of the CPU's, to an expert that was not in RAM
    disk_bytes: int = 0
    disk_nanoseconds: int = 0  # that calls waited

    @property
    def routes(self) -> int:
        return self.cpu_routes + self.gpu_routes + self.streamed_routes

    @property
    def cpu_bytes_per_second(self) -> float:
        return self.cpu_bytes * 1e9 / max(self.cpu_nanoseconds, 1)

    def describe(self, seconds: float) -> str:
        """Return a line for the log, about a span of time that had routes."""
        places = {"on the CPU": self.cpu_routes, "on the GPU": self.gpu_routes, "streamed": self.streamed_routes}
        shares = ", ".join(f"{routes / self.routes:.0%} {place}" for place, routes in places.items() if routes)
        parts = [f"{self.routes} routes in {seconds:.0f} s ({shares}) and {self.inactive_routes} inactive"]
        if self.cpu_routes:
            busy = self.cpu_nanoseconds / 1e9 / seconds
            rate = self.cpu_bytes_per_second / 1e9
            parts.append(f"CPU experts ran {busy:.0%} of the time, at {rate:.1f} GB/s")
        if self.missed_routes:
            missed = self.missed_routes / self.routes
            waited = self.disk_nanoseconds / 1e9 / seconds
            parts.append(f"{missed:.0%} came from disk, which was waited for {waited:.0%} of the time")
        if self.swaps or self.failed_swaps:
            failed = f", {self.failed_swaps} failed" if self.failed_swaps else ""
            parts.append(f"{self.swaps} {'swap' if self.swaps == 1 else 'swaps'}{failed}")
        return "; ".join(parts)

    def __add__(self, other: Self) -> Self:
        return self._with(operator.add, other)

    def __sub__(self, other: Self) -> Self:
        return self._with(operator.sub, other)

    def _with(self, operation: Callable[[int, int], int], other: Self) -> Self:
        return type(self)(*map(operation, vars(self).values(), vars(other).values()))
