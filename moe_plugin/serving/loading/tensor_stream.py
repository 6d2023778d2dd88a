"""Corrects a checkpoint's tensors on their way from an engine's reader to its model."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from moe_plugin.checkpoint import names
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.tensors import CheckpointTensors
from moe_plugin.serving.dense.hidden_quantization import expanded
from moe_plugin.serving.named_tensors import Named, change_while_loading
from moe_plugin.util.checks import listed
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import log


def correct_while_loading(model: Any, location: Location, shards: Sequence[LayerShard]) -> None:
    """Have a model get each tensor once, and in 16 bits the experts of any of its `shards` that are stored unalike."""
    unalike = [shard for shard in shards if shard.expands_experts]
    if unalike:
        log.warning(
            "the experts of %d layers, such as %s, are not all stored alike. So those layers are served in 16 bits, "
            "which takes more memory. --moe-quantize int8 or int4 would shrink them.",
            len(unalike),
            unalike[0].name,
        )
        change_while_loading(model, lambda weights: _with_expanded_experts(weights, unalike))
    change_while_loading(model, lambda weights: each_once(weights, CheckpointTensors(location)))


def each_once(weights: Iterable[Named], tensors: CheckpointTensors) -> Iterator[Named]:
    """Yield one copy of each tensor: the one that the index assigns, where several files hold it.

    Engines read every tensor of each file, so a shard that was reused from an older checkpoint would overwrite newer
    ones. `tensors` is first asked after a tensor has come, when the engine has downloaded the files.
    """
    settled: set[str] = set()
    unindexed: set[str] = set()
    for name, tensor in weights:
        if name not in tensors.copies:
            yield name, tensor
        elif name in unindexed and tensors.copies_differ(name):
            raise PluginError(
                f"moe-plugin: the checkpoint has differing copies of {name}, and no index says whether that in "
                f"{listed([path.name for path in tensors.copies[name]])} counts. Remove the stale one."
            )
        elif name not in settled:
            settled.add(name)
            indexed = tensors.indexed_copy(name)
            if indexed is None:
                unindexed.add(name)
            yield name, tensor if indexed is None else indexed.to(tensor.device)


def _with_expanded_experts(weights: Iterable[Named], shards: Sequence[LayerShard]) -> Iterator[Named]:
    layers = {names.layer(shard.name) for shard in shards}
    quantization = shards[0].quantization
    dtype: torch.dtype = quantization.plain.dtype

    def is_theirs(name: str) -> bool:
        return bool(names.experts_module(name)) and names.layer(name) in layers

    # The experts of a layer must have one type.
    for name, tensor in expanded(weights, quantization, dtype, is_theirs):
        yield name, tensor.to(dtype) if is_theirs(name) else tensor
