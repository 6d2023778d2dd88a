"""`Linear`, the public class that packs and runs one dense layer."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from moe_plugin.arguments import check_has_data, check_is_readable, check_options
from moe_plugin.backends import registry
from moe_plugin.backends.base import Options
from moe_plugin.backends.cpu.linear import CpuLinear
from moe_plugin.backends.cpu.selection import tier_for_linear
from moe_plugin.backends.engine_gpu import EngineGpu
from moe_plugin.backends.linear import PackedLinear
from moe_plugin.core.weight import Weight
from moe_plugin.host.memory import require_memory
from moe_plugin.packed_layer import PackedLayer
from moe_plugin.util.checks import FLOAT_DTYPES, check_tensor, shape_error
from moe_plugin.util.errors import OutOfMemoryError
from moe_plugin.util.log import format_bytes

_MAX_OUTPUTS = 1 << 24  # as for one Weight


class Linear(PackedLayer):
    """A dense layer, `x @ W.T + bias`, that runs still packed. The caller may free its tensors afterwards.

    Args:
        weight: a `Weight` of one matrix, so with E = 1. Or a list of such, in any formats, that take the same inputs,
            as q, k and v do. Their outputs then lie side by side.
        precision, threads, isa: as for `Experts`.
        device: "cpu", "cuda" or "cuda:N".
    """

    _layer: PackedLinear

    def __init__(
        self,
        weight: Weight | Sequence[Weight],
        *,
        precision: str = "fast",
        threads: int | None = None,
        isa: str | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        check_options(precision, threads)
        weights = _checked_weights(weight)
        backend = registry.open_backend("device", device, gpus=[registry.ENGINES_GPU])
        require_memory(sum(part._source_bytes for part in weights), "this linear layer")
        options = Options(precision, isa, threads)
        if isinstance(backend, EngineGpu):
            self._layer = _built_on(backend, weights, options)
        else:
            self._layer = CpuLinear(weights, tier_for_linear(weights, options), options)
        self._device = backend.device
        self._inputs = weights[0]._shape[2]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """Return the `[..., N]` outputs for `[..., K]` inputs, in x's dtype and on x's device."""
        check_tensor("x", x, FLOAT_DTYPES)
        if x.dim() == 0 or x.shape[-1] != self._inputs:
            raise shape_error("x", f"[..., {self._inputs}]", x.shape)
        check_is_readable("x", x)
        if x.dim() == 2 and x.device == self._device:
            return self._layer(x)
        out = self._layer(x.reshape(-1, self._inputs).to(self._device))
        return out.reshape(*x.shape[:-1], self._layer.outputs).to(x.device)

    def __repr__(self) -> str:
        return f"<Linear {self.kernel}, {self.nbytes} bytes>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Linear cannot be pickled: build it in the process that calls it, or before that forks")


def _built_on(gpu: EngineGpu, weights: Sequence[Weight], options: Options) -> PackedLinear:
    try:
        return gpu.build_linear(weights, options)
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(
            f"this linear layer does not fit the {format_bytes(gpu.free_bytes())} that is free on {gpu.name}. "
            "Free some of its memory, or pass device='cpu'."
        ) from error


def _checked_weights(given: object) -> list[Weight]:
    """Return the layer's weights as a list, or raise unless each is one matrix and all have as many columns."""
    is_list = isinstance(given, list | tuple)
    weights: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not weights:
        raise ValueError("weight: expected at least one Weight, got none")
    for index, weight in enumerate(weights):
        name = f"weight[{index}]" if is_list else "weight"
        if not isinstance(weight, Weight):
            raise TypeError(f"{name}: expected a moe_plugin.Weight, got {type(weight).__name__}")
        columns = weights[0]._shape[2]
        if weight._shape[0] != 1 or weight._shape[2] != columns:
            raise shape_error(name, f"[1, N, {columns}] once unpacked", weight._shape)
        check_has_data(name, weight)
    outputs = sum(weight._shape[1] for weight in weights)
    if outputs > _MAX_OUTPUTS:
        raise ValueError(f"weight: expected at most {_MAX_OUTPUTS} rows in all, got {outputs}")
    return weights
