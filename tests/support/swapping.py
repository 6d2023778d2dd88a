"""Layers that adapt, on any kind of GPU, and a mover that never rests."""

import itertools
import random

from moe_plugin import Activation
from moe_plugin.backends.base import Options, Split
from moe_plugin.backends.building import pack_and_build
from moe_plugin.backends.cpu.selection import configure
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.serving.swapping import mover
from moe_plugin.serving.swapping.policy import Policy, Swap


def adapting(layer, gpu, held, precision="precise"):
    weights = [layer.samples[name].weight() for name in ("gate", "up", "down")]
    definition = LayerDefinition(*weights, Activation(layer.activation))
    config = configure(definition, Options(precision, threads=2))
    return pack_and_build(gpu.prepare(config, Split.ADAPTING), definition, held)


def restless_mover(layers, monkeypatch):
    """Whenever it can, it swaps a random expert of every layer."""
    generator = random.Random(0)

    def propose(_, held, most):
        others = [sorted(set(range(layer.experts)) - set(layer.device_experts)) for layer in layers]
        return [Swap(index, *map(generator.choice, pair)) for index, pair in enumerate(zip(others, held, strict=True))]

    monkeypatch.setattr(Policy, "propose", propose)
    monkeypatch.setattr(mover, "STEPS_PER_DECISION", 1)
    return mover.Mover(layers, clock=itertools.count().__next__)
