"""Times contenders in alternating rounds."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from moe_plugin.core import reference
from peers.contender import CHECKED_ROWS, Contender
from peers.workload import Workload

OURS = "moe-plugin"
WRONG = 0.1  # a contender with an error above this has not computed the layer
_HEATS = 3
_IN_REACH = 1.5  # a peer that is slower than this, beside the fastest peer, runs no further rounds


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
        times = _time_in_turns([each for each in contenders if errors[each] <= WRONG], rounds)
        _, (ids, *_), _ = workload.batch(tokens)
        read = workload.definition().stored_bytes * len(ids.unique()) / workload.shape.experts
        operations = 6 * ids.numel() * workload.shape.width * workload.shape.intermediate
        for each in contenders:
            own = times.get(each, [float("inf")])
            seconds = statistics.median(own)
            yield Result(
                shape=shape,
                format=workload.format,
                tokens=tokens,
                name=each.name,
                kernel=each.kernel or "",
                error=errors[each],
                rounds=len(times.get(each, ())),
                ms=seconds * 1e3,
                gb_per_s=read / seconds / 1e9,
                gop_per_s=operations / seconds / 1e9,
                ratio=statistics.median(theirs / ours for theirs, ours in zip(own, times[contenders[0]], strict=False)),
            )


def _time_in_turns(contenders: list[Contender], rounds: int) -> dict[Contender, list[float]]:
    first = {each: each.first_seconds for each in contenders if not each.name.startswith(OURS)}
    hopeless = max(2 * _IN_REACH * min(first.values(), default=0), 1)  # seconds, which no start-up cost explains
    times = {each: [first[each]] if first.get(each, 0) > hopeless else [] for each in contenders}
    contenders = [each for each in contenders if not times[each]]
    for round in range(rounds):
        for each in contenders[:: -1 if round % 2 else 1]:
            times[each].append(each.take_turn())
        best = {each: min(times[each]) for each in contenders if not each.name.startswith(OURS)}
        reach = min(best.values(), default=0) * _IN_REACH * (1 if round + 1 >= _HEATS else 2)
        contenders = [each for each in contenders if best.get(each, 0) <= reach]
    return times
