"""What staying awake saves: the CPU's share of a decoding layer, after a pause as long as a GPU's attention.

It needs no GPU, since it calls the CPU as the hand-off's thread does.
"""

import argparse
import statistics
import time
from typing import cast

import torch

from moe_plugin.backends.base import Options
from moe_plugin.backends.building import build_layer
from moe_plugin.backends.cpu import runtime
from moe_plugin.backends.cpu.backend import CpuBackend
from moe_plugin.backends.cpu.layer import CpuLayer
from moe_plugin.core import samples
from moe_plugin.core.formats import FORMATS
from moe_plugin.jit.c_api import matrix
from moe_plugin.tools.bench.workload import SHAPES, random_layer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b-a3b")
    parser.add_argument("--pause-us", type=float, default=200)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    shape, generator, options = SHAPES[arguments.shape], torch.Generator().manual_seed(0), Options()
    definition = random_layer(FORMATS["int4"], shape, generator)
    layer = cast(CpuLayer, build_layer(CpuBackend.open(), definition, options, []))
    api, threads = runtime.on_cores(options.cores), options.thread_count
    x, out = torch.randn(1, shape.width, generator=generator), torch.empty(1, shape.width)

    def median_seconds(routes: list[torch.Tensor], weights: torch.Tensor, awake: int) -> float:
        time.sleep(2 * runtime.AWAKE_MICROSECONDS / 1e6)
        seconds = []
        for ids in routes * (256 // len(routes)):
            batch = api.Batch(matrix(x), matrix(ids), matrix(weights), out.data_ptr(), 1, ids.shape[1], True, awake)
            start = time.perf_counter() + arguments.pause_us / 1e6
            while time.perf_counter() < start:
                pass
            api.moe_forward(layer.native.handle, batch)
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds)

    for top_k in (1, 2, 4, 8):
        routes, weights = samples.cycling_routes(1, shape.experts, top_k, generator)
        pairs = [
            [median_seconds(routes, weights, awake) for awake in (0, runtime.awake_microseconds(options))]
            for _ in range(arguments.rounds)
        ]
        asleep, awake = (statistics.median(column) * 1e6 for column in zip(*pairs, strict=True))
        ratio = statistics.median(before / after for before, after in pairs)
        print(
            f"{top_k} routes, {threads} threads: {asleep:.0f} µs asleep, {awake:.0f} awake, {ratio:.2f} times as fast"
        )


if __name__ == "__main__":
    main()
