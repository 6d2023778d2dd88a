"""Times a layer on the CPU, beside its memory bandwidth and its multiply-add peak."""

import dataclasses
import statistics
import time
import timeit
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch

from moe_plugin.backends.cpu import limits
from moe_plugin.backends.cpu.backend import CpuBackend
from moe_plugin.backends.cpu.experts import CpuLayer
from moe_plugin.core import samples
from moe_plugin.core.formats import FORMATS
from moe_plugin.core.weight import Encoding
from moe_plugin.experts import Experts
from moe_plugin.tools.bench.workload import LayerBench, Rates, Result, Shape, random_layer

_TIMED_BYTES = 512 << 20  # for an estimate of decode speed: more than most CPUs' caches
_SECONDS_PER_ROUND = 0.1


@dataclass(frozen=True)
class Timing(Rates):
    share_of_read: float
    share_of_peak: float


@dataclass(frozen=True)
class CpuResult(Result):
    threads: int
    bytes_stored: int
    pack_gb_per_s: float
    overhead_us: float
    read_gb_per_s: float
    peak: str  # which of the peaks the shares refer to
    peaks_gop_per_s: dict[str, float]
    timings: list[Timing]

    def describe(self, shape: str, device: str) -> tuple[str, list[dict[str, str]], str]:
        peaks = ", ".join(f"{name.replace('_', ' ')} {rate:.0f}" for name, rate in self.peaks_gop_per_s.items())
        rows = [
            {"tokens": str(row.tokens), "ms": f"{row.ms:.3f}", "GB/s": f"{row.gb_per_s:.1f}"}
            | {"of read": f"{row.share_of_read:.0%}", "Gop/s": f"{row.gop_per_s:.0f}"}
            | {f"of {self.peak} peak": f"{row.share_of_peak:.0%}"}
            for row in self.timings
        ]
        return (
            f"{self.kernel}, {shape}, {self.threads} threads of {device}\n"
            f"limits: read {self.read_gb_per_s:.1f} GB/s; Gop/s: {peaks}",
            rows,
            f"error {self.error:.2%}, overhead {self.overhead_us:.1f} µs a call, packed at "
            f"{self.pack_gb_per_s:.1f} GB/s into {self.bytes_held / self.bytes_stored:.3f} of the stored size",
        )


def decode_gb_per_s(encoding: Encoding) -> float:
    """The rate at which this machine reads experts of that encoding, one token at a time."""
    top_k, width, intermediate = 8, 2048, 768
    experts = max(_TIMED_BYTES // (3 * intermediate * encoding.format.row_bytes(width)), top_k)
    bench = CpuBench(CpuBackend.open(), encoding, Shape(experts, top_k, width, intermediate), "fast", None, None)
    return statistics.median(bench._time_calls(1)[1] for _ in range(5)) / 1e9


class CpuBench(LayerBench):
    def run(self, token_counts: Sequence[int], rounds: int) -> CpuResult:
        del self._experts  # which was built while kernels were compiled and checked, so packing is timed again
        start, self._experts = time.perf_counter(), self._build()
        pack_seconds, median = time.perf_counter() - start, statistics.median
        layer, own_peak = (
            cast(CpuLayer, self._experts._layer),
            "fp32" if self._definition.up._format.multiplies_floats else "int8",
        )
        sweeps = {
            pattern: median(limits.read_bandwidth(layer, pattern) for _ in range(5))
            for pattern in range(limits.READ_PATTERNS)
        }
        pattern = max(sweeps, key=sweeps.__getitem__)
        reads, peaks = [], {peak: list[float]() for peak in limits.PEAKS}
        rows: dict[int, list[tuple[float, ...]]] = {tokens: [] for tokens in token_counts}
        for _ in range(rounds):
            reads.append(median(limits.read_bandwidth(layer, pattern) for _ in range(5)))
            for peak, rates in peaks.items():
                rates.append(limits.multiply_add_peak(layer.config, peak))
            for tokens, row in rows.items():
                seconds, read, operations = self._time_calls(tokens)
                shares = (read / reads[-1], operations / peaks[own_peak][-1])
                row.append((seconds * 1e3, read / 1e9, operations / 1e9, *shares))
        return CpuResult(
            kernel=self._experts.kernel,
            threads=layer.config.options.thread_count,
            bytes_held=self._experts.nbytes,
            bytes_stored=self._definition.source_bytes,
            pack_gb_per_s=self._definition.source_bytes / pack_seconds / 1e9,
            overhead_us=self._overhead() * 1e6,
            error=self._error(),
            read_gb_per_s=median(reads) / 1e9,
            peak=own_peak,
            peaks_gop_per_s={peak: median(rates) / 1e9 for peak, rates in peaks.items()},
            timings=[Timing(tokens, *map(median, zip(*row, strict=True))) for tokens, row in rows.items()],
        )

    def decode_seconds(self, thread_counts: Sequence[int], rounds: int) -> list[float]:
        """Of a call with one token, for each count of threads. They take turns with the same weights."""
        layer = cast(CpuLayer, self._experts._layer)
        options = (dataclasses.replace(layer.config.options, threads=count) for count in thread_counts)
        builders = (CpuBackend.open().prepare(dataclasses.replace(layer.config, options=each)) for each in options)
        variants = [CpuLayer(builder, layer.on_host) for builder in builders]
        table = [[self._time_calls(1, variant)[0] for variant in variants] for _ in range(rounds)]
        return list(map(statistics.median, zip(*table, strict=True)))

    def _time_calls(self, tokens: int, layer: CpuLayer | None = None) -> tuple[float, float, float]:
        """Seconds a call, and bytes and operations a second."""
        shape, x, call = self._shape, self._inputs(tokens), layer or self._experts
        routes, weights = samples.cycling_routes(tokens, shape.experts, shape.top_k, self._generator)
        call(x, routes[-1], weights)
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < _SECONDS_PER_ROUND or not calls:
            call(x, routes[calls % len(routes)], weights)
            calls += 1
        seconds = elapsed / calls
        read = self._experts.nbytes * len(routes[0].unique()) / shape.experts
        return seconds, read / seconds, 6 * weights.numel() * shape.width * shape.intermediate / seconds

    def _overhead(self, calls: int = 500) -> float:
        """Seconds for a call that goes through every phase, on every thread, with next to no arithmetic."""
        top_k, config = self._shape.top_k, self._experts._layer.config
        tiny = random_layer(FORMATS["int4"], Shape(top_k, top_k, 32, 32), self._generator)
        experts = Experts(
            gate=tiny.gate, up=tiny.up, down=tiny.down, threads=config.options.threads, isa=config.tier.name
        )
        arguments = (torch.ones(1, 32).bfloat16(), *samples.random_routes(1, top_k, top_k, self._generator))
        return statistics.median(timeit.repeat(lambda: experts(*arguments), number=calls, repeat=11)) / calls
