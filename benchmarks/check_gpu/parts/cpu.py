"""What `moe-plugin bench` does, with twice the threads each time."""

from collections.abc import Iterator

from check_gpu.findings import Figure, Finding, Problem
from check_gpu.sizes import Sizes
from moe_plugin.backends.checks.tolerance import TOLERANCE
from moe_plugin.backends.cpu.backend import CpuBackend
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.core.formats import FORMATS
from moe_plugin.host.cores import default_threads
from moe_plugin.tools.bench.cpu import CpuBench
from moe_plugin.tools.bench.model import thread_counts


def run(_: CudaBackend, sizes: Sizes) -> Iterator[Finding]:
    for threads in thread_counts(default_threads()):
        result = CpuBench(CpuBackend.open(), FORMATS["int4"], sizes.shape, "fast", threads, None).run(
            sizes.cpu_tokens, min(sizes.rounds, 3)
        )
        name = f"{result.kernel} on {threads}"
        yield Figure(f"{name}, a plain read", result.read_gb_per_s, "GB/s")
        yield Figure(f"{name}, overhead", result.overhead_us, "µs a call")
        for timing in result.timings:
            case = f"{name}, batch of {timing.tokens}"
            yield Figure(f"{case}, a layer", timing.ms, "ms")
            if timing.tokens == 1:
                yield Figure(f"{case}, reading", 100 * timing.share_of_read, "% of a plain read")
            else:
                yield Figure(f"{case}, arithmetic", timing.gop_per_s, "Gop/s")
        if not result.error <= TOLERANCE["fast"]:
            yield Problem(f"{name}: an error of {result.error:.2g}, where {TOLERANCE['fast']} is allowed")
