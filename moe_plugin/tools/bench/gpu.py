"""Times a layer on a GPU, beside its copy bandwidth. Where torch has graphs, also beside plain torch, all as graphs."""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from moe_plugin.backends.base import Backend, Layer
from moe_plugin.backends.engine_gpu import EngineGpu
from moe_plugin.core import reference, samples
from moe_plugin.tools.bench.workload import LayerBench, Rates, Result
from moe_plugin.util.errors import OutOfMemoryError
from moe_plugin.util.timing import seconds_per_call

_SECONDS_PER_ROUND = 0.05
_COPIED_BYTES = 256 << 20  # several times any L2
_HAND_OFFS = 32

Timer = Callable[[], float]


@dataclass(frozen=True)
class GpuTiming(Rates):
    """The rates at one number of tokens, beside the GPU's copy bandwidth and, where it was timed, plain torch."""

    share_of_copy: float
    torch_ms: float | None = None
    speed_up: float | None = None


@dataclass(frozen=True)
class GpuResult(Result):
    """What `moe-plugin bench` reports of one layer on a GPU."""

    copy_gb_per_s: float  # read and written
    hand_off_us: float  # for a token's way to the CPU and back
    timings: list[GpuTiming]

    def describe(self, shape: str, device: str) -> tuple[str, list[dict[str, str]], str]:
        rows = []
        for timing in self.timings:
            row = {
                "tokens": str(timing.tokens),
                "ms": f"{timing.ms:.4f}",
                "GB/s": f"{timing.gb_per_s:.1f}",
                "of copy": f"{timing.share_of_copy:.0%}",
                "Gop/s": f"{timing.gop_per_s:.0f}",
            }
            if timing.torch_ms:
                row |= {"torch bf16, ms": f"{timing.torch_ms:.4f}", "speed-up": f"{timing.speed_up:.2f}"}
            rows.append(row)
        return (
            f"{self.kernel}, {shape}, {device}\nlimit: copy {self.copy_gb_per_s:.1f} GB/s, read and written",
            rows,
            f"error {self.error:.2%}; a hand-off to the CPU adds {self.hand_off_us:.1f} µs to a layer",
        )


class Stopwatch:
    """Times calls on a GPU. Where the back end has graphs, it times a graph of them, unless told not to."""

    def __init__(self, gpu: Backend, uses_graphs: bool = True) -> None:
        self._gpu = gpu
        self._uses_graphs = uses_graphs
        self._in_graphs: list[object] = []  # a graph does not keep its tensors alive

    def timer(self, calls: Sequence[Callable[[], object]]) -> Timer:
        """Return a function that measures the mean seconds of one of the calls, which take turns."""
        turns = itertools.cycle(calls)
        calls_per_turn = 1
        repeats = 1
        if isinstance(self._gpu, EngineGpu) and self._uses_graphs:
            for call in calls:
                call()
            self._gpu.synchronize()
            replay = self._gpu.capture(lambda: self._in_graphs.extend((call, call()) for call in calls))
            turns = itertools.cycle([replay])
            calls_per_turn = len(calls)

        def run_and_wait() -> None:
            for _ in range(repeats):
                next(turns)()
            self._gpu.synchronize()

        def measure() -> float:
            nonlocal repeats
            self._gpu.before_step()  # as a server does, or the first hand-off would wait for a poll
            seconds = seconds_per_call(run_and_wait) / repeats
            repeats = min(max(int(_SECONDS_PER_ROUND / seconds), 1), 1000)
            return seconds / calls_per_turn

        measure()
        return measure


def without_the_cpus_work(layer: Layer, timer: Timer) -> float:
    """Return the seconds of a call that has one route on the CPU, less those that the CPU spent on it."""
    before = layer.usage()
    seconds = timer()
    after = layer.usage()
    return seconds - (after.cpu_nanoseconds - before.cpu_nanoseconds) / 1e9 / (after.cpu_routes - before.cpu_routes)


class GpuBench(LayerBench):
    """Times one layer on a GPU."""

    def __init__(self, gpu: Backend, *layer: Any) -> None:
        super().__init__(gpu, *layer)
        self._timer = Stopwatch(gpu).timer
        self._split = self._build(device_experts=[0])
        try:
            self._copy = gpu.copier(_COPIED_BYTES)
            self._plain = [
                reference.dequantize(weight, 0).bfloat16().to(gpu.device).repeat(self._shape.experts, 1, 1)
                for weight in self._definition.weights
                if isinstance(gpu, EngineGpu)
            ]
        except torch.OutOfMemoryError as error:
            raise OutOfMemoryError(f"{gpu.name} has no room for torch's bf16 copy; use a smaller --shape") from error

    def run(self, token_counts: Sequence[int], rounds: int) -> GpuResult:
        median = statistics.median
        copy = self._timer([self._copy])
        cases = {tokens: self._case(tokens) for tokens in token_counts}
        bandwidths: list[float] = []
        rows: dict[int, list[tuple[float, ...]]] = {tokens: [] for tokens in cases}
        for _ in range(rounds):
            bandwidths.append(2 * _COPIED_BYTES / copy())
            for tokens, (ours, plain, read) in cases.items():
                seconds = ours()
                plain_seconds = plain() if plain else None
                operations = 6 * tokens * self._shape.top_k * self._shape.width * self._shape.intermediate
                rates = (read / seconds / 1e9, operations / seconds / 1e9, read / seconds / bandwidths[-1])
                beside_torch = (plain_seconds * 1e3, plain_seconds / seconds) if plain_seconds else ()
                rows[tokens].append((seconds * 1e3, *rates, *beside_torch))
        return GpuResult(
            kernel=self._experts.kernel,
            bytes_held=self._experts.nbytes,
            error=self._error(),
            copy_gb_per_s=median(bandwidths) / 1e9,
            hand_off_us=self._hand_off(rounds) * 1e6,
            timings=[GpuTiming(tokens, *map(median, zip(*row, strict=True))) for tokens, row in rows.items()],
        )

    def _case(self, tokens: int) -> tuple[Timer, Timer | None, float]:
        """Return our timer, torch's, and the bytes that we read. Routes change between calls, to outgrow the L2."""
        shape = self._shape
        device = self._backend.device
        x = self._inputs(tokens)
        routes, weights = samples.cycling_routes(tokens, shape.experts, shape.top_k, self._generator)
        routes = [ids.to(device) for ids in routes]
        weights = weights.to(device)
        ours = self._timer([functools.partial(self._experts, x, ids, weights) for ids in routes])
        # Torch is spared the sorting.
        groups = [
            [(expert, *(ids == expert).nonzero(as_tuple=True)) for expert in ids.unique().tolist()]
            for ids in routes[:2]
        ]
        in_torch = [functools.partial(self._in_torch, x, weights, by_expert) for by_expert in groups]
        read = self._experts.nbytes * len(groups[0]) / shape.experts
        return ours, self._timer(in_torch) if self._plain else None, read

    def _in_torch(
        self, x: torch.Tensor, weights: torch.Tensor, groups: Sequence[tuple[int, torch.Tensor, torch.Tensor]]
    ) -> torch.Tensor:
        """Run the layer in plain torch. Each group is an expert, with the rows and slots of its routes."""
        gate, up, down = self._plain
        out = torch.zeros_like(x)
        for expert, rows, slots in groups:
            inputs = x[rows]
            hidden = functional.silu(inputs @ gate[expert].T) * (inputs @ up[expert].T)
            out.index_add_(0, rows, hidden @ down[expert].T * weights[rows, slots, None].bfloat16())
        return out

    def _hand_off(self, rounds: int) -> float:
        """Return the seconds that a hand-off to the CPU adds to a layer.

        The token's one route is to an expert that the GPU lacks. The CPU's own work on it is taken off.
        """
        x = self._inputs(1)
        layer = self._split._layer
        ids = x.new_ones(1, 1, dtype=torch.int32)
        weights = x.new_ones(1, 1, dtype=torch.float32)
        timer = self._timer([functools.partial(self._split, x, ids, weights)] * _HAND_OFFS)
        return statistics.median(without_the_cpus_work(layer, timer) for _ in range(rounds))
