"""Compares this checkout with an earlier commit on the CPU: the bits of every format, and the speed of a few.

Each tree runs in a process of its own, and the two take turns. It exits with 1 if packed bytes or `precise` outputs
differ. Those of `fast` are only listed, since they depend on the rule for second terms.
"""

import argparse
import ctypes
import functools
import hashlib
import multiprocessing
import os
import runpy
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TIMED_SHAPE = 32, 768, 2048  # a quarter of Qwen3-30B's experts
TOP_K = 8


def use_tree(folder: Path) -> None:
    """Have this process import the package from that folder, but draw its random weights as this checkout does."""
    sys.path.insert(0, str(folder))
    from moe_plugin.core import samples

    assert Path(samples.__file__).is_relative_to(folder)
    vars(samples).update(runpy.run_path(str(ROOT / "moe_plugin/core/samples.py")))


def format_names() -> list[str]:
    from moe_plugin.core.formats import FORMATS

    return list(FORMATS)


@functools.lru_cache(maxsize=1)
def weights_of(name: str, experts: int, intermediate: int, width: int) -> dict[str, Any]:
    import torch

    from moe_plugin.core import samples
    from moe_plugin.core.formats import FORMATS

    encoding = samples.usual_encoding(FORMATS[name])
    generator = torch.Generator().manual_seed(0)
    shapes = {"gate": (intermediate, width), "up": (intermediate, width), "down": (width, intermediate)}
    return {key: samples.random_weight(encoding, experts, *shape, generator, 4) for key, shape in shapes.items()}


def batches(tokens: int, experts: int, width: int) -> list[tuple[Any, ...]]:
    import torch

    from moe_plugin.core import samples

    generator = torch.Generator().manual_seed(tokens)
    x = torch.randn(tokens, width, generator=generator).bfloat16()
    routes, weights = samples.cycling_routes(tokens, experts, min(TOP_K, experts), generator)
    return [(x, ids, weights) for ids in routes]


def checksums(name: str) -> dict[str, str]:
    """Return digests of a small layer's packed bytes, and of its outputs for one token and for many."""
    from moe_plugin import Experts

    digests = {}
    for precision in ("precise", "fast"):
        experts = Experts(**weights_of(name, 4, 256, 512), precision=precision)
        outputs = [experts(*batches(tokens, 4, 512)[0]).float().numpy().tobytes() for tokens in (1, 40)]
        digests[precision] = hashlib.sha256(b"".join(outputs)).hexdigest()
    packed = [ctypes.string_at(bank.address, bank.size) for bank in experts._layer.on_host.banks]
    return digests | {"packed": hashlib.sha256(b"".join(packed)).hexdigest()}


def seconds(name: str) -> dict[str, float]:
    """Return the times to pack a layer, to decode a token and to run a prompt of 512."""
    from moe_plugin import Experts

    weights = weights_of(name, *TIMED_SHAPE)
    start = time.perf_counter()
    experts = Experts(**weights)
    times = {"loading": time.perf_counter() - start}
    for label, tokens, repeats in (("decode", 1, 40), ("prefill", 512, 1)):
        calls = batches(tokens, TIMED_SHAPE[0], TIMED_SHAPE[2])
        experts(*calls[-1])
        start = time.perf_counter()
        for call in calls[: 1 if tokens > 1 else None] * repeats:
            experts(*call)
        times[label] = time.perf_counter() - start
    return times


def compare_bits(trees: list[ProcessPoolExecutor], names: list[str]) -> bool:
    differing: dict[str, list[str]] = {"packed": [], "precise": [], "fast": []}
    for name in names:
        ours, theirs = [future.result() for future in [tree.submit(checksums, name) for tree in trees]]
        for kind, found in differing.items():
            if ours[kind] != theirs[kind]:
                found.append(name)
    for kind, found in differing.items():
        print(f"{kind}: {len(names) - len(found)} of {len(names)} formats have the same bits", *found)
    return not (differing["packed"] or differing["precise"])


def compare_speed(trees: list[ProcessPoolExecutor], name: str, rounds: int) -> None:
    for tree in trees:
        tree.submit(seconds, name).result()  # compiles and checks the kernels
    ratios: dict[str, list[float]] = {}
    for turn in range(rounds):
        order = trees if turn % 2 else trees[::-1]
        times = {tree: tree.submit(seconds, name).result() for tree in order}
        for label, ours in times[trees[0]].items():
            ratios.setdefault(label, []).append(ours / times[trees[1]][label])
    medians = (f"{label} {statistics.median(values):.3f}" for label, values in ratios.items())
    print(f"{name}, our time over theirs:", ", ".join(medians))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--formats", nargs="*", help="whose bits to compare; by default all of that commit's")
    parser.add_argument("--timed", nargs="*", default=["int4", "q4_k", "fp8"])
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder) / "code.tar"
        subprocess.run(
            ["git", "-C", ROOT, "archive", "-o", archive, arguments.commit, "moe_plugin", "csrc"], check=True
        )
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
        context = multiprocessing.get_context("spawn")
        trees = [ProcessPoolExecutor(1, context, use_tree, (root,)) for root in (ROOT, Path(folder))]
        with trees[0], trees[1]:
            names = trees[1].submit(format_names).result() if arguments.formats is None else arguments.formats
            is_same = compare_bits(trees, names)
            for name in arguments.timed:
                compare_speed(trees, name, arguments.rounds)
    sys.exit(0 if is_same else 1)


if __name__ == "__main__":
    main()
