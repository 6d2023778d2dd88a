"""Finds out whether the grid formats decode sooner on this machine once they are recoded."""

import statistics

import torch

from moe_plugin.backends.base import Layer, LayerConfig
from moe_plugin.backends.building import build_layer
from moe_plugin.backends.cpu.backend import CpuBackend
from moe_plugin.core import samples
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.weight import Weight
from moe_plugin.storage.matrix import MatrixLayout
from moe_plugin.util.timing import seconds_per_call

WORTHWHILE = 1.2  # times as fast
TIMED_BYTES = 256 << 20  # more than most caches, so that RAM can be a limit
_ROUNDS = 9
_TOP_K = 8


def speed_up(like: LayerConfig) -> float:
    """Return how many times as fast one token decodes once experts like these are recoded.

    It times random experts of that layer's formats and size. Where RAM is the limit, the result is below one.
    """
    experts = max(TIMED_BYTES // like.expert_bytes, _TOP_K)
    generator = torch.Generator().manual_seed(0)

    def random_weight(matrix: MatrixLayout) -> Weight:
        return samples.random_weight(matrix.encoding, experts, matrix.rows, matrix.columns, generator, distinct=1)

    with torch.device("cpu"):
        layout = like.layout
        gate = random_weight(layout.gate) if layout.gate else None
        definition = LayerDefinition(gate, random_weight(layout.up), random_weight(layout.down), like.activation)
        as_stored = build_layer(CpuBackend.open(), definition, like.options, [])
        recoded = build_layer(CpuBackend.open(), definition.recoded(), like.options, [])
        x = torch.randn(1, like.width, generator=generator, dtype=torch.float32)
        routes, weights = samples.cycling_routes(1, experts, _TOP_K, generator)

    def seconds(layer: Layer) -> float:
        def decode() -> None:
            for ids in routes:
                layer(x, ids, weights)

        return seconds_per_call(decode)

    return statistics.median(seconds(as_stored) / seconds(recoded) for _ in range(_ROUNDS))
