"""What a worker's experts have done."""

import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Self

from moe_plugin.cpu.layer import CpuLayer
from moe_plugin.device.layer import DeviceLayer


@dataclasses.dataclass(frozen=True)
class Usage:
    cpu_routes: int = 0
    gpu_routes: int = 0
    streamed_routes: int = 0
    inactive_routes: int = 0
    cpu_nanoseconds: int = 0
    cpu_bytes: int = 0
    swaps: int = 0
    failed_swaps: int = 0

    @classmethod
    def of(cls, layers: Iterable[CpuLayer | DeviceLayer]) -> Self:
        total = cls()
        for layer in layers:
            if isinstance(layer, DeviceLayer):
                tally = layer.tally()
                total += cls(gpu_routes=tally.resident, streamed_routes=tally.streamed, inactive_routes=tally.inactive)
            if host := layer.host if isinstance(layer, DeviceLayer) else layer:
                work = host.work()
                total += cls(
                    cpu_routes=work.routes,
                    inactive_routes=work.inactive_routes if host is layer else 0,  # or the GPU's are among them
                    cpu_nanoseconds=work.nanoseconds,
                    cpu_bytes=work.bytes,
                )
        return total

    @property
    def routes(self) -> int:
        return self.cpu_routes + self.gpu_routes + self.streamed_routes

    @property
    def cpu_bytes_per_second(self) -> float:
        return self.cpu_bytes * 1e9 / max(self.cpu_nanoseconds, 1)

    def describe(self, seconds: float) -> str:
        """For the log, of a span with routes."""
        places = {"on the CPU": self.cpu_routes, "on the GPU": self.gpu_routes, "streamed": self.streamed_routes}
        shares = ", ".join(f"{routes / self.routes:.0%} {place}" for place, routes in places.items() if routes)
        parts = [f"{self.routes} routes in {seconds:.0f} s ({shares}) and {self.inactive_routes} inactive"]
        if self.cpu_routes:
            busy, rate = self.cpu_nanoseconds / 1e9 / seconds, self.cpu_bytes_per_second / 1e9
            parts.append(f"CPU experts ran {busy:.0%} of the time, at {rate:.1f} GB/s")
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
