"""A checkpoint with no values, for a model of which there is only a config.

The engine's dummy loader runs, but the plugin does as for a real checkpoint: the model has its stand-ins, and a layer
is built once all of them are filled. The experts get their address space, and are never packed.
"""

import dataclasses

import torch

from moe_plugin.backends import building
from moe_plugin.core.lazy_weight import LazyWeight
from moe_plugin.serving.loading.collector import Collector
from moe_plugin.serving.loading.loader import Loader

_used_writers = set()


def install():
    stock_declare = Loader.declare
    stock_pack = building.pack

    def declare(loader, shard, declared):
        is_dummy = loader.reads_gguf(shard)  # since the dummy router would not match the file's
        return stock_declare(loader, dataclasses.replace(shard, is_dummy=is_dummy), declared)

    def allocate(collector, name, dtype):
        return torch.empty_like(collector._declared[name], dtype=dtype)

    def pack(definition, config, experts):
        is_from_checkpoint = isinstance(definition.up, LazyWeight)
        return config.allocate(experts) if is_from_checkpoint else stock_pack(definition, config, experts)

    Loader.declare = declare
    Collector._allocate = allocate
    building.pack = pack


def fill(card, stand_in):
    """Write the whole of a stand-in, unless that was done under its other name."""
    if stand_in._writer not in _used_writers:
        _used_writers.add(stand_in._writer)
        stand_in.data.copy_(torch.empty(stand_in.shape, dtype=stand_in.dtype, device="meta"))
        card.events["stand-ins filled"] += 1
