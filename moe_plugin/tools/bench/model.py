"""Times a model's own layers on the CPU, from one thread to all, and finds the flags that suit them."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from moe_plugin.backends.cpu import recoding
from moe_plugin.backends.cpu.backend import CpuBackend
from moe_plugin.core.formats import FORMATS
from moe_plugin.host.cores import default_threads
from moe_plugin.model.model import Model
from moe_plugin.tools.bench.cpu import CpuBench
from moe_plugin.tools.bench.workload import Shape, grouped
from moe_plugin.util.log import format_bytes

_TIMED_BYTES = 1 << 30  # of experts, or what two tokens read if that is more
_AS_GOOD = 0.98  # of the best rate. Threads beyond those that reach it are better left to the engine.


@dataclass(frozen=True)
class ThreadRate:
    threads: int
    tokens_per_s: float
    gb_per_s: float
    recoded_tokens_per_s: float | None


@dataclass(frozen=True)
class ModelResult:
    model: str
    formats: dict[str, int]  # and the layers that have each
    shape: Shape
    bytes_a_token: int
    recoding_bytes: int
    rates: list[ThreadRate]
    tokens_per_s: float  # with the flags
    flags: list[str]

    def describe(self, cpu: str) -> tuple[str, list[dict[str, str]], str]:
        shape, layers = self.shape, ", ".join(f"{count} layers of {name}" for name, count in self.formats.items())
        rows = [
            {"threads": str(row.threads), "tok/s": f"{row.tokens_per_s:.1f}", "GB/s": f"{row.gb_per_s:.1f}"}
            | ({"recoded, tok/s": f"{row.recoded_tokens_per_s:.1f}"} if row.recoded_tokens_per_s else {})
            for row in self.rates
        ]
        more = f" Recoding takes {format_bytes(self.recoding_bytes)} more RAM." * ("--moe-recode" in self.flags)
        return (
            f"{self.model} on {cpu}\n{layers}, top {shape.top_k} of {shape.experts}, {shape.width} x "
            f"{shape.intermediate}; a token reads {format_bytes(self.bytes_a_token)} of experts",
            rows,
            f"With all of them on the CPU, its experts allow {self.tokens_per_s:.1f} tok/s. The rest of the model adds "
            f"its time, and experts on a GPU save theirs.\nFlags: {' '.join(self.flags) or 'none are needed'}."
            f"{more}",
        )


def thread_counts(most: int) -> list[int]:
    doubling = [1 << power for power in range(most.bit_length())]
    return sorted({*doubling, most, *([most // 2, 3 * most // 4, most - 1] if most >= 8 else [])})


def bench_model(model: Model, precision: str, threads: int | None, isa: str | None, rounds: int) -> ModelResult:
    routed, config = model.weights.routed, model.architecture.config
    if refusal := next(filter(None, (layer.refusal for layer in routed)), None):
        raise ValueError(f"cannot serve the experts of {model.name}: {refusal}")
    shape = Shape(config.experts, config.top_k, model.architecture.expert_width, config.expert_intermediate)
    counts, share = thread_counts(threads or default_threads()), shape.top_k / shape.experts
    formats, read = Counter(layer.format for layer in routed), share * sum(layer.stored for layer in routed)

    def tokens_per_s(is_recoded: bool) -> list[float]:
        totals = [0.0] * len(counts)
        for name in formats:
            stored = share * sum(layer.stored for layer in routed if layer.format == name)
            for index, each in enumerate(_seconds_a_byte(name, is_recoded, shape, precision, isa, counts, rounds)):
                totals[index] += stored * each
        return [1 / seconds for seconds in totals]

    plain = tokens_per_s(False)
    recoded = tokens_per_s(True) if any(FORMATS[name].recoded_codec for name in formats) else []
    recodes = max(recoded, default=0) >= recoding.WORTHWHILE * max(plain)
    best = recoded if recodes else plain
    chosen = next(index for index, rate in enumerate(best) if rate >= _AS_GOOD * max(best))
    flags = ["--moe-threads", str(counts[chosen])] * (counts[chosen] != default_threads())
    flags += ["--moe-recode", "on"] * recodes
    flags += ["--moe-precision", precision] * (precision != "fast") + (["--moe-isa", isa] if isa else [])
    rates = [
        ThreadRate(count, plain[index], plain[index] * read / 1e9, recoded[index] if recoded else None)
        for index, count in enumerate(counts)
    ]
    more = sum(layer.recoding for layer in routed)
    return ModelResult(model.name, dict(formats), shape, int(read), more, rates, best[chosen], flags)


def _seconds_a_byte(
    name: str, is_recoded: bool, shape: Shape, precision: str, isa: str | None, counts: Sequence[int], rounds: int
) -> list[float]:
    """For each count of threads, and by stored bytes. A small layer gets further experts, which no cache holds."""
    format = FORMATS[name]
    expert_bytes = 3 * shape.intermediate * format.row_bytes(shape.width)
    timed = dataclasses.replace(shape, experts=max(min(_TIMED_BYTES // expert_bytes, 4096), 2 * shape.top_k))
    bench = CpuBench(CpuBackend.open(), grouped(format, is_recoded=is_recoded), timed, precision, counts[-1], isa)
    return [seconds / (shape.top_k * expert_bytes) for seconds in bench.decode_seconds(counts, rounds)]
