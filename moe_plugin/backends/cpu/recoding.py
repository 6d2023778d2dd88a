"""Finds out whether the grid formats decode sooner on this machine once they are recoded."""

import itertools
import statistics

import torch

from moe_plugin.backends.base import Layer, LayerConfig
from moe_plugin.backends.building import build_layer
from moe_plugin.backends.cpu.backend import CpuBackend
from moe_plugin.core import samples
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.util.timing import seconds_per_call

WORTHWHILE = 1.2  # times as fast
TIMED_BYTES = 256 << 20  # more than most caches, so that RAM can be a limit
_ROUNDS, _TOP_K = 9, 8


def speed_up(like: LayerConfig) -> float:
    """At one token, on random experts of that layer's formats and size. Where RAM is the limit, it is below one."""
    experts, generator = max(TIMED_BYTES // like.expert_bytes, _TOP_K), torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        gate, up, down = (
            samples.random_weight(each.encoding, experts, each.rows, each.columns, generator, 1) if each else None
            for each in like.layout.projections
        )
        assert up and down
        definition = LayerDefinition(gate, up, down, like.activation)
        layers = [build_layer(CpuBackend.open(), each, like.options, []) for each in (definition, definition.recoded())]
        x = torch.randn(1, like.layout.up.columns, generator=generator, dtype=torch.float32)
        routes, weights = samples.cycling_routes(1, experts, _TOP_K, generator)

    def seconds(layer: Layer) -> float:
        def decode() -> None:
            for ids in routes:
                layer(x, ids, weights)

        return seconds_per_call(decode)

    return statistics.median(
        seconds(stored) / seconds(recoded) for stored, recoded in itertools.repeat(layers, _ROUNDS)
    )
