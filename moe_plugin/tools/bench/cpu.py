"""Times a layer on the CPU, beside its memory bandwidth and its multiply-add peak."""

import dataclasses
import itertools
import statistics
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
from moe_plugin.util.timing import seconds_per_call

_TIMED_BYTES = 512 << 20  # for an estimate of decode speed: more than most CPUs' caches
_SECONDS_PER_ROUND = 0.1


@dataclass(frozen=True)
class CpuTiming(Rates):
    """The rates at one number of tokens, also as shares of the CPU's read bandwidth and multiply-add peak."""

    share_of_read: float
    share_of_peak: float


@dataclass(frozen=True)
class CpuResult(Result):
    """What `moe-plugin bench` reports of one layer on the CPU."""

    threads: int
    bytes_stored: int
    pack_gb_per_s: float
    overhead_us: float
    read_gb_per_s: float
    peak: str  # which of the peaks the shares refer to
    peaks_gop_per_s: dict[str, float]
    timings: list[CpuTiming]

    def describe(self, shape: str, device: str) -> tuple[str, list[dict[str, str]], str]:
        peaks = ", ".join(f"{name.replace('_', ' ')} {rate:.0f}" for name, rate in self.peaks_gop_per_s.items())
        rows = [
            {
                "tokens": str(row.tokens),
                "ms": f"{row.ms:.3f}",
                "GB/s": f"{row.gb_per_s:.1f}",
                "of read": f"{row.share_of_read:.0%}",
                "Gop/s": f"{row.gop_per_s:.0f}",
                f"of {self.peak} peak": f"{row.share_of_peak:.0%}",
            }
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
    """Return the rate at which this machine reads experts of that encoding, one token at a time."""
    top_k = 8
    width = 2048
    intermediate = 768
    experts = max(_TIMED_BYTES // (3 * intermediate * encoding.format.row_bytes(width)), top_k)
    bench = CpuBench(CpuBackend.open(), encoding, Shape(experts, top_k, width, intermediate), "fast", None, None)
    return statistics.median(bench._time_calls(1)[1] for _ in range(5)) / 1e9


class CpuBench(LayerBench):
    """Times one layer on the CPU."""

    def run(self, token_counts: Sequence[int], rounds: int) -> CpuResult:
        del self._experts  # which was built while kernels were compiled and checked, so packing is timed again
        pack_seconds = seconds_per_call(self._pack)
        median = statistics.median
        layer = cast(CpuLayer, self._experts._layer)
        relevant_peak = "fp32" if self._definition.up._format.multiplies_floats else "int8"
        sweeps = {
            pattern: median(limits.read_bandwidth(layer, pattern) for _ in range(5))
            for pattern in limits.read_patterns()
        }
        pattern = max(sweeps, key=sweeps.__getitem__)
        reads = []
        peaks = []
        rows: dict[int, list[tuple[float, ...]]] = {tokens: [] for tokens in token_counts}
        for _ in range(rounds):
            reads.append(median(limits.read_bandwidth(layer, pattern) for _ in range(5)))
            peaks.append(limits.multiply_add_peaks(layer.config))
            for tokens, row in rows.items():
                seconds, read, operations = self._time_calls(tokens)
                shares = (read / reads[-1], operations / peaks[-1][relevant_peak])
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
            peak=relevant_peak,
            peaks_gop_per_s={peak: median(rates[peak] for rates in peaks) / 1e9 for peak in peaks[0]},
            timings=[CpuTiming(tokens, *map(median, zip(*row, strict=True))) for tokens, row in rows.items()],
        )

    def decode_seconds(self, thread_counts: Sequence[int], rounds: int) -> list[float]:
        """Return the seconds of a call with one token, for each count of threads. They take turns on one layer."""
        layer = cast(CpuLayer, self._experts._layer)
        variants = []
        for count in thread_counts:
            options = dataclasses.replace(layer.config.options, threads=count)
            builder = CpuBackend.open().prepare(dataclasses.replace(layer.config, options=options))
            variants.append(CpuLayer(builder, layer.on_host))
        table = [[self._time_calls(1, variant)[0] for variant in variants] for _ in range(rounds)]
        return list(map(statistics.median, zip(*table, strict=True)))

    def _pack(self) -> None:
        self._experts = self._build()

    def _time_calls(self, tokens: int, layer: CpuLayer | None = None) -> tuple[float, float, float]:
        """Return the seconds of a call, and its bytes and operations a second."""
        shape = self._shape
        x = self._inputs(tokens)
        call = layer or self._experts
        routes, weights = samples.cycling_routes(tokens, shape.experts, shape.top_k, self._generator)
        call(x, routes[-1], weights)
        turns = itertools.cycle(routes)
        seconds = seconds_per_call(lambda: call(x, next(turns), weights), _SECONDS_PER_ROUND)
        read = self._experts.nbytes * len(routes[0].unique()) / shape.experts
        return seconds, read / seconds, 6 * weights.numel() * shape.width * shape.intermediate / seconds

    def _overhead(self, calls: int = 500) -> float:
        """Return the seconds of a call that goes through every phase, on every thread, with next to no arithmetic."""
        top_k = self._shape.top_k
        config = self._experts._layer.config
        tiny = random_layer(FORMATS["int4"], Shape(top_k, top_k, 32, 32), self._generator)
        experts = Experts(
            gate=tiny.gate, up=tiny.up, down=tiny.down, threads=config.options.threads, isa=config.tier.name
        )
        arguments = (torch.ones(1, 32).bfloat16(), *samples.random_routes(1, top_k, top_k, self._generator))

        def call_repeatedly() -> None:
            for _ in range(calls):
                experts(*arguments)

        return statistics.median(seconds_per_call(call_repeatedly) for _ in range(11)) / calls
