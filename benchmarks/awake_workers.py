"""The CPU's share of a decoding layer as it runs beside a GPU: after a pause as long as attention, and beside the
engine's thread, which spins while it waits for the GPU.

It needs no GPU. It waits and calls as the hand-off's thread does, and a spinning process stands for the engine's.
Times are means, since a thread that loses its core holds up few calls, but each for long.
"""

import argparse
import dataclasses
import os
import signal
import statistics
import subprocess
import sys
import time
from typing import cast

import torch

from moe_plugin.backends.base import Options
from moe_plugin.backends.building import build_layer
from moe_plugin.backends.cpu.backend import CpuBackend
from moe_plugin.backends.cpu.experts import CpuLayer
from moe_plugin.backends.native import runtime
from moe_plugin.core import samples
from moe_plugin.core.formats import FORMATS
from moe_plugin.jit import c_api
from moe_plugin.tools.bench.workload import SHAPES, random_layer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b-a3b")
    parser.add_argument("--pause-us", type=float, default=200)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    shape, generator, options = SHAPES[arguments.shape], torch.Generator().manual_seed(0), Options()
    definition = random_layer(FORMATS["int4"], shape, generator)
    whole = cast(CpuLayer, build_layer(CpuBackend.open(), definition, options, []))
    fewer = dataclasses.replace(options, threads=options.cores.threads_beside_a_busy_one)
    sparing = CpuLayer(CpuBackend.open().prepare(dataclasses.replace(whole.config, options=fewer)), whole.on_host)
    x, out = torch.randn(1, shape.width, generator=generator), torch.empty(1, shape.width)
    api, awake = runtime.on_cores(options.cores), runtime.AWAKE_MICROSECONDS
    cases = {
        f"{options.thread_count} threads, awake": (whole, awake, signal.SIGSTOP),
        f"{options.thread_count} threads, asleep": (whole, 0, signal.SIGSTOP),
        f"{options.thread_count} threads, beside a busy one": (whole, awake, signal.SIGCONT),
        f"the default of {fewer.threads}, beside a busy one": (sparing, awake, signal.SIGCONT),
    }

    def seconds(top_k: int, layer: CpuLayer, stays: int, to_engine: signal.Signals) -> float:
        routes, weights = samples.cycling_routes(1, shape.experts, top_k, generator)
        engine.send_signal(to_engine)
        time.sleep(2 * awake / 1e6)
        times = []
        for ids in routes * (256 // len(routes)):
            batch = c_api.batch(api, x, ids, weights, out)
            batch.has_float_output = True
            batch.awake_microseconds = stays
            start = time.perf_counter() + arguments.pause_us / 1e6
            while time.perf_counter() < start:
                os.sched_yield()
            api.moe_forward(layer.native.handle, batch)
            times.append(time.perf_counter() - start)
        return statistics.mean(times)

    engine = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        for top_k in (1, 2, 8):
            table = [[seconds(top_k, *case) for case in cases.values()] for _ in range(arguments.rounds)]
            for index, name in enumerate(cases):
                own, first = ([row[column] for row in table] for column in (index, 0))
                print(
                    f"{top_k} routes, {name}: {1e6 * statistics.mean(own):.0f} µs, {sum(own) / sum(first):.2f} times "
                    f"the first, and {1e6 * max(own):.0f} µs in the worst round"
                )
    finally:
        engine.kill()


if __name__ == "__main__":
    main()
