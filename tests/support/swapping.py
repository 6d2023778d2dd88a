"""Layers that adapt, on any kind of GPU, and a mover that never rests."""

import random

import numpy as np

from moe_plugin import Activation
from moe_plugin.backends.base import Options, Split
from moe_plugin.backends.building import pack_and_build
from moe_plugin.backends.cpu.selection import configure
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.serving.swapping import policy
from moe_plugin.serving.swapping.ledger import Ledger
from moe_plugin.serving.swapping.mover import Mover


def adapting(layer, gpu, held, precision="precise"):
    weights = [layer.samples[name].weight() for name in ("gate", "up", "down")]
    definition = LayerDefinition(*weights, Activation(layer.activation))
    config = configure(definition, Options(precision, threads=2))
    return pack_and_build(gpu.prepare(config, Split.ADAPTING), definition, held)


def restless_mover(layers, monkeypatch):
    """At every step and every streamed prompt, it swaps a random expert of each layer that has all its slots open."""
    generator = random.Random(0)

    def propose(rates, slots, is_open, costs):
        for index in np.flatnonzero(is_open.all(1)).tolist():
            others = sorted(set(range(rates.routes.shape[1])) - set(slots[index].tolist()))
            yield policy.Swap(index, generator.choice(others), generator.randrange(slots.shape[1]))

    monkeypatch.setattr(policy, "propose", propose)
    monkeypatch.setattr(Ledger, "allows_none", False)
    monkeypatch.setattr(Ledger, "allows", lambda *_: True)
    return Mover(layers, clock=float)
