"""Times experts that come from a store, beside the drive's own rate and beside experts that are all in RAM.

Every ratio is within one round, and the median of the rounds is printed. Run it with nothing else on the machine.
"""

import argparse
import dataclasses
import gc
import json
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from moe_plugin import Activation
from moe_plugin.backends.base import Layer
from moe_plugin.checkpoint.experts import CheckpointExperts
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.rules.quantization import Quantization
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.loading.loader import Loader
from moe_plugin.storage.layout import PAGE_BYTES
from moe_plugin.storage.store import drive
from moe_plugin.storage.store.pager import PagedExperts, Pager
from moe_plugin.tools.bench.workload import SHAPES, Shape

_MXFP4 = Quantization({"quant_method": "mxfp4"}, torch.bfloat16)
_STEPS, _PROMPT_TOKENS = 16, 1024
_SETTLING_SECONDS = 6  # a virtual machine's disk is slow while freed memory goes back to the host
# Bytes and threads, of which the fastest is the drive's rate.
_PLAIN_READS = ((1 << 20, 8), (4 << 20, 4), (1 << 20, 32))

Call = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def start(shape: Shape, count: int, store: Path | None, ram: str = "100%") -> list[Layer]:
    """Loads made-up layers as a server does."""
    loader = Loader(Settings.parse({"placement": "cpu", "store": store, "ram": ram}), location=Location("made-up"))
    ids = tuple(range(shape.experts))
    shard = LayerShard(
        "", shape.width, shape.intermediate, ids, len(ids), Activation("silu"), _MXFP4, top_k=shape.top_k
    )
    for index in range(count):
        own = dataclasses.replace(shard, name=f"model.layers.{index}.mlp.experts", is_dummy=True)
        loader.declare(own, CheckpointExperts(own).declared)
    loader.prepare()
    loader.complete()
    return [layer.experts for layer in loader.layers]


def filled(layers: Sequence[Layer]) -> Pager:
    on_host = layers[0].on_host
    assert isinstance(on_host, PagedExperts)
    while on_host.pager.is_reading():
        time.sleep(0.002)
    return on_host.pager


def calls(shape: Shape, tokens: int, count: int) -> list[Call]:
    """Routes are even, which is the worst case for a cache."""
    x, weights = torch.randn(tokens, shape.width).bfloat16(), torch.rand(tokens, shape.top_k)
    return [(x, torch.rand(tokens, shape.experts).topk(shape.top_k).indices, weights) for _ in range(count)]


def run(layers: Sequence[Layer], steps: Sequence[Call]) -> tuple[float, int, list[torch.Tensor]]:
    """Returns the seconds, the bytes that were read from disk, and the outputs."""
    before, began = sum(layer.usage().disk_bytes for layer in layers), time.perf_counter()
    outputs = [layer(*call) for call in steps for layer in layers]
    return time.perf_counter() - began, sum(layer.usage().disk_bytes for layer in layers) - before, outputs


def drive_rate(pager: Pager, in_order: bool = False) -> float:
    """In order it reads the whole store, and otherwise 1 GiB of it."""
    rates = []
    for size, threads in _PLAIN_READS:
        pieces = [
            (file.descriptor, PAGE_BYTES + at) for file in pager.files for at in range(0, file.nbytes - size, size)
        ]
        chosen = pieces if in_order else random.sample(pieces, min((1 << 30) // size, len(pieces)))
        rates.append(drive.read_rate(chosen, size, threads))
    return max(rates)


def one_round(shape: Shape, count: int, store: Path, ram: str) -> dict[str, float]:
    # Made anew each time, since where its pages happen to lie changes its speed by a few percent.
    whole, began = start(shape, count, None), time.perf_counter()
    # A virtual machine may have to ask its host for memory, but not for that which it has only just freed.
    filled(start(shape, count, store))
    into_new_memory = time.perf_counter() - began
    gc.collect()
    began = time.perf_counter()
    present = start(shape, count, store)
    run(present, calls(shape, 1, 1))
    answered = time.perf_counter() - began
    pager = filled(present)
    restart = time.perf_counter() - began
    plain_read = sum(file.nbytes for file in pager.files) / drive_rate(pager, in_order=True)
    pairs = [
        [run(layers, [step])[0] for layers in (present, whole)[::order]][::order]
        for step, order in zip(calls(shape, 1, 4 * _STEPS), [1, -1] * 2 * _STEPS, strict=True)
    ]
    figures = {
        "first step of a restart, s": answered,
        "restart into new memory / plain read": into_new_memory / plain_read,
        "restart into memory just freed / plain read": restart / plain_read,
        "decode, all present / no store": statistics.median(stored / plain for stored, plain in pairs),
    }
    del present
    pager = filled(partial := start(shape, count, store, ram))
    time.sleep(_SETTLING_SECONDS)
    for name, steps in (("decode", calls(shape, 1, _STEPS)), ("prefill", calls(shape, _PROMPT_TOKENS, 1))):
        compute, _, expected = run(whole, steps)
        rate, (seconds, missed, outputs) = drive_rate(pager), run(partial, steps)
        if not all(map(torch.equal, outputs, expected)):
            raise SystemExit(f"{name} from the store gave other outputs than from RAM")
        figures |= {
            f"{name}, ms a step": 1e3 * seconds / len(steps),
            f"{name} / (compute + missed bytes at the drive's rate)": seconds / (compute + missed / rate),
            f"{name}, bytes read over its whole time / the drive's rate": missed / seconds / rate,
        }
    began = time.perf_counter()
    read = -sum(layer.usage().disk_bytes for layer in partial)
    for _, ids, _ in calls(shape, 1, _STEPS):
        for index in range(count):
            pager.fetch(index, ids[0].tolist())
    read += sum(layer.usage().disk_bytes for layer in partial)
    misses = read / (time.perf_counter() - began)
    rate = drive_rate(pager)
    return figures | {"the drive's rate, GB/s": rate / 1e9, "a step's misses alone / the drive's rate": misses / rate}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="on the drive to measure; what is written there is removed")
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b-a3b")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--ram", default="25%")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    shape, count = SHAPES[arguments.shape], arguments.layers
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        filled(start(shape, count, Path(folder), arguments.ram))
        rounds = [one_round(shape, count, Path(folder), arguments.ram) for _ in range(arguments.rounds)]
    print(
        json.dumps({name: round(statistics.median(each[name] for each in rounds), 3) for name in rounds[0]}, indent=2)
    )


if __name__ == "__main__":
    main()
