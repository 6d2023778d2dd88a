"""The parameters to which an engine's loader writes a layer's experts, as the checkpoint's dialects declare them.

Both engines' loaders go by the same attributes of a parameter, and give its `weight_loader` the same arguments.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from moe_plugin.checkpoint.dialects.base import (
    ALL,
    UNREAD,
    ZERO_POINTS,
    Dialect,
    Stored,
    contradiction,
    without_block_axes,
)
from moe_plugin.checkpoint.dialects.gptq import Gptq
from moe_plugin.checkpoint.dialects.grouped import GroupedIntegers
from moe_plugin.checkpoint.experts import CheckpointExperts
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.serving.frontend import refusals
from moe_plugin.serving.loading.loader import Loader
from moe_plugin.serving.loading.served_layer import ServedLayer
from moe_plugin.util.errors import PluginError

Parameters = dict[str, torch.nn.Parameter]
WeightLoader = Callable[..., Any]

_ENGINES_STEMS = ("w13", "w2")


def declare(loader: Loader, shard: LayerShard, weight_loader: WeightLoader) -> tuple[ServedLayer, Parameters]:
    """Hand a layer to the loader, and return it with the parameters that the engine's layer is to have.

    `weight_loader` is the engine's, which cuts a rank's share out of each tensor.
    """
    stored = CheckpointExperts(shard)
    served = loader.declare(shard, stored.declared)
    is_checked = served.is_from_checkpoint  # even if the store has the layer, which may be from an earlier release
    parameters = {}
    for name, tensor in served.parameters.items():
        stem, suffix = name.split("_", 1)
        dialect = stored.dialects[stem]
        block = dialect.tensors.get(suffix, Stored(tensor.dtype))
        whole_block = stored.whole_dialects[stem].tensors.get(suffix, block)
        for spelling in {suffix, block.alias or suffix}:  # some models rename a tensor
            load = weight_loader if stem in _ENGINES_STEMS else _loading_apart(served, stored.dialects, spelling)
            if block != whole_block:
                load = _repeating_scales(load, shard, "down" if stem == "w2" else "up", whole_block, block)
            load = _discard if served.is_in_store else load
            if not block.is_read and stem in _ENGINES_STEMS:
                load = _checking_unread(shard.name, suffix)
            elif suffix in dialect.tensors:
                load = _checking_shape(load, shard, stem, suffix, stored.whole_dialects[stem])
            parameters[f"{'w2' if stem == 'w2' else 'w13'}_{spelling}"] = _parameter(
                tensor,
                load if is_checked else _discard,
                quant_method=_division(dialect, block),
                is_transposed=dialect.rows_last,
            )
    if any(len(dialect.tensors) > 1 for dialect in stored.dialects.values()):
        for suffix in (*UNREAD, "weight_zero_point"):
            unread = _without_values(suffix, _checking_unread(shard.name, suffix) if is_checked else _discard)
            parameters |= {name: parameter for name, parameter in unread.items() if name not in parameters}
    may_be_gptq = shard.expands_experts or any(isinstance(dialect, Gptq) for dialect in stored.dialects.values())
    if may_be_gptq and not shard.has_bias:
        parameters |= _without_values("bias", _requiring_zeros(shard.name))
    return served, parameters


def _division(dialect: Dialect, block: Stored) -> str:
    """Return the engines' word for what one scale covers. vLLM transposes those of blocks along with the weights."""
    if block.rows == ALL:
        return "tensor"
    if block.columns == ALL:
        return "channel"
    return "group" if isinstance(dialect, GroupedIntegers) else "block"


def _without_values(suffix: str, weight_loader: WeightLoader) -> Parameters:
    return {f"{stem}_{suffix}": _parameter(torch.empty(0), weight_loader) for stem in _ENGINES_STEMS}


def _parameter(tensor: torch.Tensor, weight_loader: WeightLoader, **attributes: object) -> torch.nn.Parameter:
    parameter = torch.nn.Parameter(tensor, requires_grad=False)
    vars(parameter).update(attributes, weight_loader=weight_loader)
    return parameter


def _discard(*args: Any, **kwargs: Any) -> bool:
    return True


def _checking_unread(layer: str, suffix: str) -> WeightLoader:
    """Return the loader of a tensor that the config makes needless, which stops the start if the config is wrong."""

    def load(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
        problem = contradiction(suffix, loaded_weight)
        if problem:
            raise refusals.contradicts_its_config(layer, problem)
        return True

    return load


def _checking_shape(
    weight_loader: WeightLoader, shard: LayerShard, stem: str, suffix: str, dialect: Dialect
) -> WeightLoader:
    """Return a loader that refuses too large a tensor of a down projection, which an engine would cut to size.

    Scales of smaller groups than the config states would then be taken for those of the first large ones.
    """
    expected = dialect.tensors[suffix].shape(*shard.whole_shape("down"))
    expected = expected[::-1] if dialect.rows_last else expected

    def load(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        matrix = without_block_axes(loaded_weight)
        if stem == "w2" and matrix.dim() == 2 and any(map(operator.gt, matrix.shape, expected)):
            problem = (
                f"a down projection's {suffix} has the shape {list(matrix.shape)}, and its config gives {expected}"
            )
            raise refusals.contradicts_its_config(shard.name, problem)
        return weight_loader(param, matrix, *args, **kwargs)

    return load


def _requiring_zeros(layer: str) -> WeightLoader:
    """Return the loader of the biases that GPTQ's tools save even where the model has none."""

    def load(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
        if loaded_weight.any():
            raise PluginError(
                f"moe-plugin: the checkpoint has biases for {layer}, though the model's experts have none. "
                "Use another checkpoint."
            )
        return True

    return load


def _repeating_scales(
    weight_loader: WeightLoader, shard: LayerShard, projection: str, large: Stored, small: Stored
) -> WeightLoader:
    """Return a loader that repeats the scale of each large block for the small ones in it, which ranks can divide."""
    shape = shard.whole_shape(projection)
    expected = large.shape(*shape)
    rows, columns = small.shape(*shape)

    def load(param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if list(loaded_weight.shape[-2:]) != expected:
            raise PluginError(
                f"moe-plugin: {shard.name} expected scales of shape {expected}, got {list(loaded_weight.shape)}. "
                "The checkpoint does not match its config.json: correct that, or use another checkpoint."
            )
        scales = loaded_weight.repeat_interleave(large.rows // small.rows, dim=-2)
        scales = scales.repeat_interleave(large.columns // small.columns, dim=-1)
        return weight_loader(param, scales[..., :rows, :columns], *args, **kwargs)

    return load


def _loading_apart(served: ServedLayer, dialects: dict[str, Dialect], spelling: str) -> WeightLoader:
    """Return a loader that passes this rank's rows of gate and up to separate parameters. Engines know only one."""
    shard = served.shard

    def load(
        param: Any, loaded_weight: torch.Tensor, weight_name: str, shard_id: str, expert_id: int, **_: Any
    ) -> bool:
        if expert_id not in shard.expert_ids:
            return False
        dialect = dialects[shard_id]
        suffix = dialect.own_suffix(spelling)
        if suffix in ZERO_POINTS and not (suffix in dialect.tensors and dialect.tensors[suffix].is_read):
            return _checking_unread(shard.name, suffix)(param, loaded_weight)
        target = served.parameters.get(f"{shard_id}_{suffix}")
        if target is None:
            raise refusals.unexpected_tensor(shard.name, spelling, dialect.title)
        axis = -1 if dialect.rows_last else 0
        share = loaded_weight if target.dim() == 1 else loaded_weight.chunk(shard.tp_size, axis)[shard.tp_rank]
        target[shard.expert_ids.index(expert_id)].copy_(share.reshape(()) if target.dim() == 1 else share)
        return True

    return load
