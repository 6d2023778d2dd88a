"""A layer's parameters as its dialects declare them, for where an engine's own method would not load it unchanged.

Both engines' loaders go by the same attributes of a parameter, and give its `weight_loader` the same arguments.
"""

from collections.abc import Callable
from typing import Any

import torch

from moe_plugin.checkpoint.dialect import ALL, UNREAD, Dialect, Stored
from moe_plugin.checkpoint.experts import CheckpointExperts
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.serving import refusals
from moe_plugin.serving.loader import Loader
from moe_plugin.serving.served_layer import ServedLayer

Parameters = dict[str, torch.nn.Parameter]


def declare(loader: Loader, shard: LayerShard, weight_loader: Callable[..., Any]) -> tuple[ServedLayer, Parameters]:
    """`weight_loader` is the engine's, which cuts a rank's share out of each tensor."""
    served = loader.declare(shard, (stored := CheckpointExperts(shard)).declared)
    is_read, parameters = not (loader.reads_gguf(shard) or served.file), {}
    for name, tensor in served.parameters.items():
        stem, suffix = name.split("_", 1)
        block = (dialect := stored.dialects[stem]).tensors.get(suffix, Stored(tensor.dtype))
        division = "tensor" if block.rows == ALL else "channel" if block.columns == ALL else "group"
        for spelling in {suffix, block.alias or suffix}:  # some models rename a tensor
            load = weight_loader if stem in ("w13", "w2") else _loading_apart(served, stored.dialects, spelling)
            parameters[f"{'w2' if stem == 'w2' else 'w13'}_{spelling}"] = _parameter(
                tensor, load if is_read else _discard, quant_method=division, is_transposed=dialect.rows_last
            )
    is_quantized = any(len(dialect.tensors) > 1 for dialect in stored.dialects.values())
    return served, parameters | (for_unread_tensors() if is_quantized else {})


def for_unread_tensors() -> Parameters:
    return {f"{stem}_{suffix}": _parameter(torch.empty(0), _discard) for stem in ("w13", "w2") for suffix in UNREAD}


def _parameter(tensor: torch.Tensor, weight_loader: Callable[..., Any], **attributes: object) -> torch.nn.Parameter:
    parameter = torch.nn.Parameter(tensor, requires_grad=False)
    vars(parameter).update(attributes, weight_loader=weight_loader)
    return parameter


def _discard(*args: Any, **kwargs: Any) -> bool:
    return True


def _loading_apart(served: ServedLayer, dialects: dict[str, Dialect], spelling: str) -> Callable[..., bool]:
    """Engines hand gate and up to one parameter. This passes each on to its own, with only this rank's rows."""
    shard = served.shard

    def load(
        param: Any, loaded_weight: torch.Tensor, weight_name: str, shard_id: str, expert_id: int, **_: Any
    ) -> bool:
        if expert_id not in shard.expert_ids:
            return False
        dialect = dialects[shard_id]
        suffix = dialect.own_suffix(spelling)
        if (target := served.parameters.get(f"{shard_id}_{suffix}")) is None:
            raise refusals.unexpected_tensor(shard.name, spelling, dialect.title)
        axis = -1 if dialect.rows_last else 0
        share = loaded_weight if target.dim() == 1 else loaded_weight.chunk(shard.tp_size, axis)[shard.tp_rank]
        target[shard.expert_ids.index(expert_id)].copy_(share.reshape(()) if target.dim() == 1 else share)
        return True

    return load
