"""A long prompt on a layer whose experts are all on the CPU, pinned and then through the ring."""

import functools
import math
from collections.abc import Iterator

import torch

from check_gpu import workloads
from check_gpu.findings import Figure, Finding, Problem
from check_gpu.sizes import Sizes
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.core import samples
from moe_plugin.tools.bench.gpu import Stopwatch

_EVERY_EXPERT = 1e-6  # routes at which one breaks even
_ATTENTION_KERNELS = 8


def run(gpu: CudaBackend, sizes: Sizes) -> Iterator[Finding]:
    shape, tokens, stopwatch = sizes.shape, sizes.prompt_tokens, Stopwatch(gpu, uses_graphs=False)
    layer = workloads.on_gpu(gpu, definition := workloads.int4_layer(shape), [], tokens)
    ids, weights = samples.random_routes(tokens, shape.experts, shape.top_k, torch.default_generator)
    batch = workloads.batch_on(gpu, shape.width, ids, weights)
    size = len(ids.unique()) * layer.host_bytes // shape.experts
    source = torch.zeros(size, dtype=torch.uint8, pin_memory=gpu.device.type == "cuda")
    copy = functools.partial(torch.empty_like(source, device=gpu.device).copy_, source, non_blocking=True)

    def call(break_even_routes: float) -> torch.Tensor:
        layer.break_even_routes = break_even_routes
        return layer(*batch)

    def measure(way: str) -> Iterator[Finding]:
        chosen = layer.break_even_routes
        cases = {"chosen": chosen, "all": _EVERY_EXPERT, "none": math.inf}
        timers = {key: stopwatch.timer([functools.partial(call, routes)]) for key, routes in cases.items()}
        seconds = workloads.medians({**timers, "pcie": stopwatch.timer([copy])}, min(sizes.rounds, 3))
        before, out = layer.route_counts().streamed, call(_EVERY_EXPERT)
        gpu.synchronize()
        if (streamed := layer.route_counts().streamed - before) != ids.numel():
            yield Problem(f"{way}: {streamed} of {ids.numel()} routes were streamed, where all should be")
        yield from workloads.errors(way, definition, out, *batch)
        yield Figure(f"{way}, PCIe beside it", size / seconds["pcie"] / 1e9, "GB/s")
        yield Figure(
            f"{way}, copying experts alone", layer.host_bytes / shape.experts / layer.copy_seconds(16) / 1e9, "GB/s"
        )
        yield Figure(f"{way}, streaming every expert", seconds["all"] * 1e3, "ms")
        yield Figure(f"{way}, which moves them at", 100 * seconds["pcie"] / seconds["all"], "% of PCIe")
        yield Figure(f"{way}, streaming none", seconds["none"] * 1e3, "ms")
        yield Figure(f"{way}, as a server chooses", seconds["chosen"] * 1e3, "ms")
        yield Figure(f"{way}, where an expert breaks even at", chosen, "routes")
        layer.break_even_routes = chosen

    def measure_in_turn() -> Iterator[Finding]:
        """Layers that follow each other, so that each can be fetched for during its attention."""
        layers = [layer, *(workloads.on_gpu(gpu, definition, [], tokens) for _ in range(3))]
        attend = workloads.attention(gpu, sizes, sizes.prompt_attention_us / _ATTENTION_KERNELS)
        outputs: list[torch.Tensor] = []
        chosen = layer.break_even_routes

        def step() -> None:
            gpu.before_step()
            outputs.clear()
            for each in layers:
                for _ in range(_ATTENTION_KERNELS):
                    attend()
                outputs.append(each(*batch))

        for each in layers:
            each.break_even_routes = _EVERY_EXPERT
        seconds = workloads.medians({"step": stopwatch.timer([step]), "pcie": stopwatch.timer([copy])}, 3)
        yield from workloads.errors("in turn", definition, outputs[-1], *batch)
        yield Figure("four layers in turn, each after its attention", seconds["step"] * 1e3, "ms")
        yield Figure(
            "whose experts keep PCIe busy for", 100 * len(layers) * seconds["pcie"] / seconds["step"], "%", at_least=90
        )
        layer.break_even_routes = chosen

    yield Figure("tokens", tokens)
    if layer.is_pinned:
        yield from measure("pinned")
        yield from measure_in_turn()
        layer.unpin()
    else:
        yield Figure("pinned", "not measured, since the budget or the system does not allow it")
    yield from measure("ring")
