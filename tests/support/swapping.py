"""Layers that adapt, on any kind of GPU, and a mover that never rests."""

import itertools
import random

from moe_plugin import Activation
from moe_plugin.adapting import mover
from moe_plugin.adapting.policy import Policy, Swap
from moe_plugin.cpu.selection import choose_tier
from moe_plugin.device.interface import Split, Target
from moe_plugin.layer_definition import LayerDefinition


def adapting(layer, gpu, held, precision="precise"):
    weights = [layer.samples[name].weight() for name in ("gate", "up", "down")]
    definition = LayerDefinition(*weights, Activation(layer.activation))
    target = Target(gpu, choose_tier(definition, precision, None), precision, threads=2)
    return gpu.prepare(definition, target, Split.ADAPTING).build(definition, held)


def restless_mover(layers, monkeypatch):
    """Whenever it can, it swaps a random expert of every layer."""
    generator = random.Random(0)

    def propose(_, held, most):
        others = [sorted(set(range(layer.experts)) - set(layer.device_experts)) for layer in layers]
        return [Swap(index, *map(generator.choice, pair)) for index, pair in enumerate(zip(others, held, strict=True))]

    monkeypatch.setattr(Policy, "propose", propose)
    monkeypatch.setattr(mover, "STEPS_PER_DECISION", 1)
    return mover.Mover(layers, clock=itertools.count().__next__)
