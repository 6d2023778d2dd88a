"""What staying awake saves: the CPU's share of a decoding layer, after a pause as long as a GPU's attention.

It needs no GPU, since it calls the CPU as the hand-off's thread does.
"""

import argparse
import ctypes
import statistics
import time

import torch

from moe_plugin import samples
from moe_plugin.bench import SHAPES, random_layer
from moe_plugin.cpu import pool
from moe_plugin.cpu.layer import CpuLayer
from moe_plugin.cpu.selection import choose_tier
from moe_plugin.formats import FORMATS
from moe_plugin.machine.cores import default_threads
from moe_plugin.native.abi import Batch, matrix


class PackedLayer(ctypes.Structure):
    """The start of the one in csrc/common/packed_layer.h."""

    _fields_ = (
        ("handle", ctypes.c_int64),
        ("forward", ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int64, ctypes.POINTER(Batch))),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b-a3b")
    parser.add_argument("--pause-us", type=float, default=200)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    shape, generator, threads = SHAPES[arguments.shape], torch.Generator().manual_seed(0), default_threads()
    definition = random_layer(FORMATS["int4"], shape, generator)
    layer = CpuLayer(definition, choose_tier(definition, "fast", None), "fast", threads)
    packed = ctypes.cast(layer.packed(), ctypes.POINTER(PackedLayer)).contents
    x, out = torch.randn(1, shape.width, generator=generator), torch.empty(1, shape.width)

    def median_seconds(routes: list[torch.Tensor], weights: torch.Tensor, awake: int) -> float:
        time.sleep(2 * pool.AWAKE_MICROSECONDS / 1e6)
        seconds = []
        for ids in routes * (256 // len(routes)):
            batch = Batch(matrix(x), matrix(ids), matrix(weights), out.data_ptr(), 1, ids.shape[1], True, awake)
            start = time.perf_counter() + arguments.pause_us / 1e6
            while time.perf_counter() < start:
                pass
            if error := packed.forward(packed.handle, batch):
                raise RuntimeError(error.decode())
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds)

    for top_k in (1, 2, 4, 8):
        routes, weights = samples.cycling_routes(1, shape.experts, top_k, generator)
        pairs = [
            [median_seconds(routes, weights, awake) for awake in (0, pool.awake_microseconds(threads))]
            for _ in range(arguments.rounds)
        ]
        asleep, awake = (statistics.median(column) * 1e6 for column in zip(*pairs, strict=True))
        ratio = statistics.median(before / after for before, after in pairs)
        print(
            f"{top_k} routes, {threads} threads: {asleep:.0f} µs asleep, {awake:.0f} awake, {ratio:.2f} times as fast"
        )


if __name__ == "__main__":
    main()
