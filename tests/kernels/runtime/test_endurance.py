"""Memory over long prompts and many calls. Each runs in a new process, whose scratch has not grown yet."""

from support.tools import ROOT, python

SETUP = """
import torch
from support.memory import resident_bytes
from support.oracle import random_layer
"""

LONG_PROMPTS = """
layer = random_layer("int4", 16, 256, 64)
batches = [layer.batch(tokens, top_k=8) for tokens in (3200, 32000)]
for threads in (1, 24):  # which sum routes in different ways
    experts = layer.experts(threads=threads)
    for batch in batches:
        before = resident_bytes()
        experts(*batch)
        print(resident_bytes() - before)
"""

MANY_CALLS = """
layer = random_layer("int4", 4, 32, 32)
experts, (x, ids, weights) = layer.experts(threads=2), layer.batch(1)
for calls in (20_000, {calls}):
    before = resident_bytes()
    for _ in range(calls):
        experts(x, ids, weights)
print(resident_bytes() - before)
"""


def growth(code):
    """With a fixed threshold, glibc gives every large output back to the system."""
    result = python("-c", SETUP + code, PYTHONPATH=ROOT / "tests", MALLOC_MMAP_THRESHOLD_=1 << 17)
    return list(map(int, result.stdout.split()))


def test_scratch_does_not_grow_with_the_prompt():
    """Unbounded, the longer prompt would take over 90 MB with one thread, and 280 MB with many."""
    _, longer, _, longer_with_many_threads = growth(LONG_PROMPTS)
    assert longer < 4 << 20 and longer_with_many_threads < 8 << 20


def test_a_million_calls_leak_nothing(exhaustive):
    """A tenth as many still show the smallest block that malloc gives."""
    calls = 1_000_000 if exhaustive else 100_000
    assert growth(MANY_CALLS.format(calls=calls))[0] < 1 << 18  # of a million, a quarter of a byte a call
