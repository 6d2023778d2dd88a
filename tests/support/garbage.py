"""Frees what earlier tests have left, for tests that count bytes."""

import gc


def collect_garbage():
    """Free every unreachable layer. That can take several passes, since a finalizer keeps its arguments alive."""
    while gc.collect():
        pass
