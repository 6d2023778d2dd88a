"""Times one layer beside the machine's limits. Both are measured in every round, since machines drift."""

import statistics
import time
import timeit
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch

from moe_plugin import reference, samples
from moe_plugin.activation import Activation
from moe_plugin.cpu import limits
from moe_plugin.cpu.layer import CpuLayer
from moe_plugin.experts import Experts
from moe_plugin.formats import FORMATS, Format
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.machine.tiers import TIERS

_SECONDS_PER_ROUND = 0.1


@dataclass(frozen=True)
class Shape:
    experts: int
    top_k: int
    width: int
    intermediate: int


SHAPES = {
    "qwen3-30b-a3b": Shape(128, 8, 2048, 768),
    "kimi-k2": Shape(48, 8, 7168, 2048),  # an eighth of its experts, so that every format fits a small machine
    "granite-1b": Shape(32, 8, 1024, 512),
}


@dataclass(frozen=True)
class Rates:
    """Medians over the rounds. A ratio in a subclass is the median of each round's own."""

    tokens: int
    ms: float
    gb_per_s: float
    gop_per_s: float


@dataclass(frozen=True)
class Timing(Rates):
    share_of_read: float
    share_of_peak: float


@dataclass(frozen=True)
class Result:
    kernel: str
    threads: int
    bytes_held: int
    bytes_stored: int
    pack_gb_per_s: float
    error: float
    overhead_us: float
    read_gb_per_s: float
    peak: str  # which of the peaks the shares refer to
    peaks_gop_per_s: dict[str, float]
    timings: list[Timing]


def random_layer(format: Format, shape: Shape, generator: torch.Generator) -> LayerDefinition:
    encoding, sizes = samples.usual_encoding(format), (shape.intermediate, shape.width)
    gate, up, down = (
        samples.random_weight(encoding, shape.experts, rows, columns, generator, distinct=2)
        for rows, columns in (sizes, sizes, sizes[::-1])
    )
    return LayerDefinition(gate, up, down, Activation("silu"))


class Bench:
    def __init__(self, format: Format, shape: Shape, precision: str, threads: int | None, isa: str | None) -> None:
        self._shape, self._generator = shape, torch.Generator().manual_seed(0)
        self._definition = layer = random_layer(format, shape, self._generator)

        def build() -> Experts:
            return Experts(gate=layer.gate, up=layer.up, down=layer.down, precision=precision, threads=threads, isa=isa)

        build()  # compiles and checks the kernels, which is no part of packing
        start = time.perf_counter()
        self._experts = build()
        self._pack_seconds = time.perf_counter() - start
        self._layer = cast(CpuLayer, self._experts._layer)
        self._tier = TIERS[self._experts.kernel.split("/")[1]]
        self._peak = "fp32" if format.multiplies_floats else "int8"

    def run(self, token_counts: Sequence[int], rounds: int) -> Result:
        layer, median = self._layer, statistics.median
        sweeps = {
            pattern: median(limits.read_bandwidth(layer, self._tier, pattern) for _ in range(5))
            for pattern in range(limits.READ_PATTERNS)
        }
        pattern = max(sweeps, key=sweeps.__getitem__)
        reads, peaks = [], {peak: list[float]() for peak in limits.PEAKS}
        rows: dict[int, list[tuple[float, ...]]] = {tokens: [] for tokens in token_counts}
        for _ in range(rounds):
            reads.append(median(limits.read_bandwidth(layer, self._tier, pattern) for _ in range(5)))
            for peak, rates in peaks.items():
                rates.append(limits.multiply_add_peak(self._tier, layer.threads, peak))
            for tokens, row in rows.items():
                seconds, read, operations = self._time_calls(tokens)
                shares = (read / reads[-1], operations / peaks[self._peak][-1])
                row.append((seconds * 1e3, read / 1e9, operations / 1e9, *shares))
        return Result(
            kernel=self._experts.kernel,
            threads=layer.threads,
            bytes_held=self._experts.nbytes,
            bytes_stored=self._definition.stored_bytes,
            pack_gb_per_s=self._definition.stored_bytes / self._pack_seconds / 1e9,
            overhead_us=self._overhead() * 1e6,
            error=self._error(),
            read_gb_per_s=median(reads) / 1e9,
            peak=self._peak,
            peaks_gop_per_s={peak: median(rates) / 1e9 for peak, rates in peaks.items()},
            timings=[Timing(tokens, *map(median, zip(*row, strict=True))) for tokens, row in rows.items()],
        )

    def decoding_gb_per_s(self, rounds: int = 5) -> float:
        return statistics.median(self._time_calls(1)[1] for _ in range(rounds)) / 1e9

    def _inputs(self, tokens: int) -> torch.Tensor:
        return torch.randn(tokens, self._shape.width, generator=self._generator).bfloat16()

    def _time_calls(self, tokens: int) -> tuple[float, float, float]:
        """Seconds a call, and bytes and operations a second."""
        shape, x = self._shape, self._inputs(tokens)
        routes, weights = samples.cycling_routes(tokens, shape.experts, shape.top_k, self._generator)
        self._experts(x, routes[-1], weights)
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < _SECONDS_PER_ROUND or not calls:
            self._experts(x, routes[calls % len(routes)], weights)
            calls += 1
        seconds = elapsed / calls
        read = self._experts.nbytes * len(routes[0].unique()) / shape.experts
        return seconds, read / seconds, 6 * weights.numel() * shape.width * shape.intermediate / seconds

    def _overhead(self, calls: int = 500) -> float:
        """Seconds for a call that goes through every phase, on every thread, with next to no arithmetic."""
        top_k, threads = self._shape.top_k, self._layer.threads
        tiny = random_layer(FORMATS["int4"], Shape(top_k, top_k, 32, 32), self._generator)
        experts = Experts(gate=tiny.gate, up=tiny.up, down=tiny.down, threads=threads, isa=self._tier.name)
        arguments = (torch.ones(1, 32).bfloat16(), *samples.random_routes(1, top_k, top_k, self._generator))
        return statistics.median(timeit.repeat(lambda: experts(*arguments), number=calls, repeat=11)) / calls

    def _error(self) -> float:
        x = self._inputs(8)
        ids, weights = samples.random_routes(len(x), 2, 2, self._generator)
        expected = reference.forward(self._definition, x, ids, weights)
        return reference.relative_error(self._experts(x, ids, weights), expected)
