"""What `moe-plugin selftest --device cuda` does."""

from collections.abc import Iterator

from check_gpu.findings import Figure, Finding, Problem
from check_gpu.sizes import Sizes
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.core.formats import FORMATS
from moe_plugin.tools import selftest


def run(gpu: CudaBackend, sizes: Sizes) -> Iterator[Finding]:
    errors = []
    for outcome in selftest.run(gpu, [FORMATS[name] for name in sizes.formats]):
        print(outcome)
        if outcome.problem:
            yield Problem(f"{outcome.subject}, {outcome.check}: {outcome.problem}")
        else:
            errors.append(outcome.error or 0)
    yield Figure("checks passed", len(errors))
    yield Figure("their largest error", 100 * max(errors, default=0), "%")
