"""Times contenders in alternating rounds."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from moe_plugin.core import reference
from peers.contender import CHECKED_ROWS, Contender
from peers.workload import Workload

OURS = "moe-plugin"
WRONG = 0.1  # a contender with an error above this has not computed the layer


@dataclass(frozen=True)
class Result:
    shape: str
    format: str
    tokens: int
    name: str
    kernel: str
    error: float
    rounds: int
    ms: float
    gb_per_s: float  # of the stored bytes of the experts that a call uses
    gop_per_s: float
    ratio: float  # the median, over the rounds, of its time divided by moe-plugin's


def race(
    contenders: list[Contender], workload: Workload, shape: str, sizes: list[int], rounds: int
) -> Iterator[Result]:
    """The first contender is moe-plugin."""
    expected = workload.expected(sizes, CHECKED_ROWS)
    for tokens in sizes:
        errors = {each: reference.relative_error(each.start(tokens), expected[tokens]) for each in contenders}
        for each, error in errors.items():
            if not error <= WRONG:
                raise SystemExit(f"error: {each.name} ({each.kernel}) is {error:.0%} off in {workload.format}")
        times = _time_in_turns(contenders, rounds)
        _, (ids, *_), _ = workload.batch(tokens)
        matrix_bytes = workload.definition().source_bytes / (3 * workload.shape.experts)
        read = matrix_bytes * workload.matrices_of_a_route * len(ids.unique())
        operations = 2 * workload.matrices_of_a_route * ids.numel() * workload.shape.width * workload.shape.intermediate
        for each in contenders:
            own = times[each]
            seconds = statistics.median(own)
            yield Result(
                shape=shape,
                format=workload.format,
                tokens=tokens,
                name=each.name,
                kernel=each.kernel or "",
                error=errors[each],
                rounds=len(own),
                ms=seconds * 1e3,
                gb_per_s=read / seconds / 1e9,
                gop_per_s=operations / seconds / 1e9,
                ratio=statistics.median(theirs / ours for theirs, ours in zip(own, times[contenders[0]], strict=True)),
            )


def _time_in_turns(contenders: list[Contender], rounds: int) -> dict[Contender, list[float]]:
    """Every contender runs every round, so that no lead rests on one that had a bad start."""
    times: dict[Contender, list[float]] = {each: [] for each in contenders}
    for round in range(rounds):
        for each in contenders[:: -1 if round % 2 else 1]:
            times[each].append(each.take_turn())
    return times
