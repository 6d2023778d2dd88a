"""Two caches whose uploads take no time: an expert that one token misses is there for the next."""

from collections.abc import Callable

import numpy as np

from replay.machine import Outcome


def least_recently_used(routes: np.ndarray, experts: int, held: int) -> Outcome:
    last_use = np.zeros((routes.shape[1], experts))

    def worth(token: int, is_used: np.ndarray) -> np.ndarray:
        last_use[is_used] = token + 1
        return last_use

    return _run(routes, experts, held, worth)


def best_possible(routes: np.ndarray, experts: int, held: int) -> Outcome:
    """Belady's rule, which knows the future: of the held experts and the missed ones, keep those needed soonest."""
    next_use = np.full((len(routes), routes.shape[1], experts), len(routes), np.int32)
    for token in reversed(range(len(routes) - 1)):
        next_use[token] = np.where(_used(routes[token + 1], experts), token + 1, next_use[token + 1])
    return _run(routes, experts, held, lambda token, _: -next_use[token])


def _used(ids: np.ndarray, experts: int) -> np.ndarray:
    is_used = np.zeros((len(ids), experts + 1), bool)  # padding, which is -1, goes to the last column
    np.put_along_axis(is_used, ids, True, 1)
    return is_used[:, :experts]


def _run(routes: np.ndarray, experts: int, held: int, worth: Callable[[int, np.ndarray], np.ndarray]) -> Outcome:
    outcome, is_held = Outcome(*np.zeros((2, len(routes)))), np.tile(np.arange(experts) < held, (routes.shape[1], 1))
    for token, ids in enumerate(routes):
        outcome.hits[token] = (np.take_along_axis(is_held, ids, 1) & (ids >= 0)).sum()
        is_used, was_held = _used(ids, experts), is_held
        ranks = np.where(was_held | is_used, worth(token, is_used) + was_held / 2, -np.inf)  # a tie moves nothing
        is_held = _used((-ranks).argsort(1)[:, :held], experts)
        outcome.uploads[token] = (is_held & ~was_held).sum()
    return outcome
