"""Divides a model's layers among the stages of a pipeline."""

from collections.abc import Sequence

import numpy as np


def partition(sizes: Sequence[int], rooms: Sequence[int]) -> list[range]:
    """Return a run of at least one layer for each stage, such that the fullest uses the least share of its room."""
    ends = np.cumsum([0, *sizes], dtype=float)
    runs = ends[None] - ends[:, None]  # by start and stop
    runs[np.tril_indices_from(runs)] = np.inf
    # For each count of layers: the fullest share of the stages so far, and where the latest of them then starts.
    fullest = np.array([0, *[np.inf] * len(sizes)])
    starts = []
    for room in rooms:
        shares = np.maximum(fullest[:, None], runs / max(room, 1))
        fullest = shares.min(axis=0)
        starts.append(shares.argmin(axis=0))
    stages = []
    stop = len(sizes)
    for best in reversed(starts):
        stages.append(range(best[stop], stop))
        stop = best[stop]
    return stages[::-1]
