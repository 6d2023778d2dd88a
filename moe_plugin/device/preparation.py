"""The parts of preparing a GPU that are the same for every back end."""

from collections.abc import Sequence

import torch

from moe_plugin import samples
from moe_plugin.device.interface import Split, Target
from moe_plugin.device.layer import DeviceLayer
from moe_plugin.errors import OutOfMemoryError
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.log import format_bytes
from moe_plugin.trial import Trial

_expert_bytes: dict[object, int] = {}


def kind_of(definition: LayerDefinition, target: Target) -> object:
    """A key for what is worth measuring only once for all the layers of a model."""
    return definition.encodings, definition.up._shape[1:], target


def expert_bytes(definition: LayerDefinition, target: Target) -> int:
    if (kind := kind_of(definition, target)) not in _expert_bytes:
        _expert_bytes[kind] = target.pack(samples.blank_layer(definition), [0]).nbytes
    return _expert_bytes[kind]


def judge(trial: Trial, layer: DeviceLayer, target: Target, token_counts: Sequence[int], remedy: str) -> None:
    """Runs the trial in batches of each size."""
    inputs = [tensor.to(target.gpu.device) for tensor in (trial.x, trial.ids, trial.weights)]
    for tokens in token_counts:
        parts = zip(*(tensor.split(tokens) for tensor in inputs), strict=True)
        trial.judge(torch.cat([layer(*part) for part in parts]).cpu(), target.gpu.label, remedy)


def build_layer(definition: LayerDefinition, target: Target, device_experts: Sequence[int]) -> DeviceLayer:
    """A server does the same in steps, for all its layers at once."""
    split = Split.FIXED if len(device_experts) < definition.experts else Split.NONE
    prepared = target.gpu.prepare(definition, target, split)
    each, free = expert_bytes(definition, target), target.gpu.free_bytes()
    if (needed := len(device_experts) * each) > free:
        raise OutOfMemoryError(
            f"{len(device_experts)} experts need {format_bytes(needed)} of {target.gpu.name}'s memory, but "
            f"{format_bytes(free)} is free. Free some, or list at most {free // each} in device_experts."
        )
    return prepared.build(definition, device_experts)
