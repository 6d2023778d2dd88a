"""Times a model's own layers on the CPU, from one thread to all, and finds the flags that suit them."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from moe_plugin.backends import recoding
from moe_plugin.backends.cpu.backend import CpuBackend
from moe_plugin.core.formats import FORMATS
from moe_plugin.host.cores import default_threads
from moe_plugin.model.model import Model
from moe_plugin.tools.bench.cpu import CpuBench
from moe_plugin.tools.bench.workload import Shape, grouped
from moe_plugin.util.log import format_bytes

_TIMED_BYTES = 1 << 30  # of experts, or what two tokens read if that is more


@dataclass(frozen=True)
class ThreadRate:
    """The decode speed that a model's experts allow with so many threads."""

    threads: int
    tokens_per_s: float
    gb_per_s: float
    recoded_tokens_per_s: float | None


@dataclass(frozen=True)
class ModelResult:
    """The speeds of a model's experts on this CPU, and the flags that give the best of them."""

    model: str
    formats: dict[str, int]  # how many layers have each
    shape: Shape
    bytes_a_token: int
    recoding_bytes: int
    rates: list[ThreadRate]
    tokens_per_s: float  # with the flags, and the best count of threads
    flags: list[str]

    def describe(self, cpu: str) -> tuple[str, list[dict[str, str]], str]:
        """Return a heading, the rows of a table, and a closing line."""
        shape = self.shape
        layers = ", ".join(f"{count} layers of {name}" for name, count in self.formats.items())
        rows = []
        for rate in self.rates:
            row = {"threads": str(rate.threads), "tok/s": f"{rate.tokens_per_s:.1f}", "GB/s": f"{rate.gb_per_s:.1f}"}
            if rate.recoded_tokens_per_s:
                row["recoded, tok/s"] = f"{rate.recoded_tokens_per_s:.1f}"
            rows.append(row)
        more = f" Recoding takes {format_bytes(self.recoding_bytes)} more RAM." if "--moe-recode" in self.flags else ""
        return (
            f"{self.model} on {cpu}\n{layers}, top {shape.top_k} of {shape.experts}, {shape.width} x "
            f"{shape.intermediate}; a token reads {format_bytes(self.bytes_a_token)} of experts",
            rows,
            f"With all of them on the CPU, its experts allow {self.tokens_per_s:.1f} tok/s. The rest of the model adds "
            f"its time, and experts on a GPU save theirs.\nFlags: {' '.join(self.flags) or 'none are needed'}."
            f"{more}",
        )


def thread_counts(most: int) -> list[int]:
    """Return the counts of threads to try: powers of two, the most, and with many cores a few near the most."""
    counts = {1 << power for power in range(most.bit_length())} | {most}
    if most >= 8:
        counts |= {most // 2, 3 * most // 4, most - 1}
    return sorted(counts)


def bench_model(model: Model, precision: str, threads: int | None, isa: str | None, rounds: int) -> ModelResult:
    """Time random layers of the model's formats and shape at each count of threads, and choose the flags."""
    routed = model.weights.routed
    config = model.architecture.config
    for layer in routed:
        if layer.refusal:
            raise ValueError(f"cannot serve the experts of {model.name}: {layer.refusal}")
    shape = Shape(config.experts, config.top_k, model.architecture.expert_width, config.expert_intermediate)
    counts = thread_counts(threads or default_threads())
    share = shape.top_k / shape.experts  # of the experts, that a token reads
    formats = Counter(layer.format for layer in routed)
    read = share * sum(layer.source_bytes for layer in routed)

    def tokens_per_s(is_recoded: bool) -> list[float]:
        totals = [0.0] * len(counts)
        for name in formats:
            stored = share * sum(layer.source_bytes for layer in routed if layer.format == name)
            for index, seconds in enumerate(_seconds_per_byte(name, is_recoded, shape, precision, isa, counts, rounds)):
                totals[index] += stored * seconds
        return [1 / seconds for seconds in totals]

    plain = tokens_per_s(False)
    recoded = tokens_per_s(True) if any(FORMATS[name].recoded_codec for name in formats) else []
    recodes = max(recoded, default=0) >= recoding.WORTHWHILE * max(plain)
    best = recoded if recodes else plain
    flags = []
    if counts[-1] != default_threads():  # never fewer than were asked for: prompts need all, and decoding drops some
        flags += ["--moe-threads", str(counts[-1])]
    if recodes:
        flags += ["--moe-recode", "on"]
    if precision != "fast":
        flags += ["--moe-precision", precision]
    if isa:
        flags += ["--moe-isa", isa]
    rates = [
        ThreadRate(count, plain[index], plain[index] * read / 1e9, recoded[index] if recoded else None)
        for index, count in enumerate(counts)
    ]
    recoding_bytes = sum(layer.recoding for layer in routed)
    return ModelResult(model.name, dict(formats), shape, int(read), recoding_bytes, rates, max(best), flags)


def _seconds_per_byte(
    name: str, is_recoded: bool, shape: Shape, precision: str, isa: str | None, counts: Sequence[int], rounds: int
) -> list[float]:
    """Return the seconds of decode for each byte of the checkpoint, at each count of threads.

    A small layer gets further experts, so that no cache holds them all.
    """
    format = FORMATS[name]
    expert_bytes = 3 * shape.intermediate * format.row_bytes(shape.width)
    timed = dataclasses.replace(shape, experts=max(min(_TIMED_BYTES // expert_bytes, 4096), 2 * shape.top_k))
    bench = CpuBench(CpuBackend.open(), grouped(format, is_recoded=is_recoded), timed, precision, counts[-1], isa)
    return [seconds / (shape.top_k * expert_bytes) for seconds in bench.decode_seconds(counts, rounds)]
