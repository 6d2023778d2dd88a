"""`Experts`, the public class that packs and runs one layer of routed experts."""

from collections import Counter
from collections.abc import Collection, Sequence
from numbers import Integral
from typing import NoReturn

import numpy as np
import torch

from moe_plugin.arguments import check_has_data, check_is_readable, check_options
from moe_plugin.backends import registry
from moe_plugin.backends.base import Layer, Options
from moe_plugin.backends.building import build_layer
from moe_plugin.core.activation import Activation
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.weight import Weight
from moe_plugin.host.memory import require_memory
from moe_plugin.packed_layer import PackedLayer
from moe_plugin.util.checks import (
    FLOAT_DTYPES,
    check_tensor,
    shape_error,
)

_ID_DTYPES = (torch.int32, torch.int64)
_WEIGHT_DTYPES = (*FLOAT_DTYPES, torch.float64)


class Experts(PackedLayer):
    """The routed experts of one layer, packed and ready to run. The caller may free its tensors afterwards.

    Args:
        gate, up, down: the projections, which may differ in format. No `gate` means ungated.
        activation: a name or an `Activation`.
        precision: "fast" rounds the inputs of integer formats to 8 bits, and on one tier those of bf16 and fp8 to
            bf16. "precise" keeps about 15 bits.
        threads: by default, one for each physical core that the process may use, with a CPU left for CUDA.
        isa: by default, the best instruction set tier that the CPU has.
        device: "cpu", "cuda", "cuda:N", "vulkan" or "vulkan:N".
        device_experts: the ids of those that a GPU holds, by default all. The rest run on the CPU.
        weight_on_input: multiply an expert's input by the route's weight, instead of its output.
    """

    _layer: Layer

    def __init__(
        self,
        *,
        gate: Weight | None = None,
        up: Weight,
        down: Weight,
        activation: str | Activation = "silu",
        precision: str = "fast",
        threads: int | None = None,
        isa: str | None = None,
        device: str | torch.device = "cpu",
        device_experts: Sequence[int] | None = None,
        weight_on_input: bool = False,
    ) -> None:
        check_options(precision, threads)
        if not isinstance(weight_on_input, bool):
            raise TypeError(f"weight_on_input: expected True or False, got {weight_on_input!r}")
        activation = activation if isinstance(activation, Activation) else Activation(activation)
        definition = LayerDefinition(gate, up, down, activation, weight_on_input)
        for name, weight in zip(("gate", "up", "down"), definition.projections, strict=True):
            if weight is not None:
                check_has_data(name, weight)

        if str(device) == "cpu" and device_experts is not None:
            raise ValueError(f"device_experts: expected None with device='cpu', got {device_experts!r}")
        held = _check_device_experts(device_experts, definition.experts)
        backend = registry.open_backend("device", device)

        require_memory(definition.source_bytes, "these experts")
        self._layer = build_layer(backend, definition, Options(precision, isa, threads), held if backend.is_gpu else [])
        self._width = definition.width

    def __call__(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """Return the layer's `[T, H]` output, in x's dtype and on x's device.

        `x` is `[T, H]`, and the ids and weights are `[T, k]`. A route whose id is outside `[0, E)` adds exactly zero
        and costs nothing.
        """
        check_tensor("x", x, FLOAT_DTYPES)
        check_tensor("topk_ids", topk_ids, _ID_DTYPES)
        check_tensor("topk_weights", topk_weights, _WEIGHT_DTYPES)
        if x.dim() != 2 or x.shape[1] != self._width:
            raise shape_error("x", f"[T, {self._width}]", x.shape)
        if topk_ids.dim() != 2 or topk_ids.shape[0] != x.shape[0]:
            raise shape_error("topk_ids", f"[{x.shape[0]}, k], a row for each of x", topk_ids.shape)
        if topk_weights.shape != topk_ids.shape:
            raise shape_error("topk_weights", f"{list(topk_ids.shape)}, like topk_ids", topk_weights.shape)
        check_is_readable("x", x)
        check_is_readable("topk_ids", topk_ids)
        check_is_readable("topk_weights", topk_weights)
        if topk_weights.dtype == torch.float64:
            topk_weights = topk_weights.float()
        return self._layer(x, topk_ids, topk_weights)

    def __repr__(self) -> str:
        return f"<Experts {self._layer.kernel}, {self.nbytes} bytes>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("Experts cannot be pickled: build them in the process that calls them, or before it forks")


def _check_device_experts(device_experts: object, experts: int) -> list[int]:
    """Return the sorted ids of the experts that a GPU is to hold, or raise if the argument is malformed."""
    if device_experts is None:
        return list(range(experts))
    ids = device_experts.tolist() if isinstance(device_experts, torch.Tensor | np.ndarray) else device_experts
    if not isinstance(ids, Collection) or not all(map(_is_integer, ids)):
        raise TypeError(f"device_experts: expected a list of expert ids, got {device_experts!r}")
    for expert in ids:
        if not 0 <= expert < experts:
            raise ValueError(f"device_experts: expected ids from 0 to {experts - 1}, got {expert}")
    for expert, count in Counter(ids).items():
        if count > 1:
            raise ValueError(f"device_experts: expected each id once, got {expert} again")
    return sorted(map(int, ids))


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
