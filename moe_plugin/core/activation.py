"""The activations: the functions between an expert's first projections and its last."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from types import MappingProxyType

import torch
from torch.nn import functional

from moe_plugin.util.checks import check_choice, listed


@dataclass(frozen=True)
class ActivationKind:
    """One kind of activation: its formula in plain torch, and the defaults of its parameters."""

    reference: Callable[..., torch.Tensor]  # takes gate, up and the parameters
    defaults: Mapping[str, float] = field(default_factory=dict)
    gated: bool = True


def _silu(gate: torch.Tensor, up: torch.Tensor, limit: float) -> torch.Tensor:
    return functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def _swiglu_oai(gate: torch.Tensor, up: torch.Tensor, alpha: float, limit: float) -> torch.Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


def _swiglu_step(gate: torch.Tensor, up: torch.Tensor, limit: float) -> torch.Tensor:
    return functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


def _situ(gate: torch.Tensor, up: torch.Tensor, beta: float, linear_beta: float) -> torch.Tensor:
    return beta * torch.tanh(gate / beta) * torch.sigmoid(gate) * linear_beta * torch.tanh(up / linear_beta)


# The kernels take an activation's parameters in this order.
ACTIVATIONS = {
    "silu": ActivationKind(_silu, {"limit": math.inf}),
    "gelu": ActivationKind(lambda gate, up: functional.gelu(gate) * up),
    "gelu_tanh": ActivationKind(lambda gate, up: functional.gelu(gate, approximate="tanh") * up),
    "swiglu_oai": ActivationKind(_swiglu_oai, {"alpha": 1.702, "limit": 7.0}),
    "situ": ActivationKind(_situ, {"beta": 4.0, "linear_beta": 25.0}),
    "relu2": ActivationKind(lambda _, up: functional.relu(up).square(), gated=False),
    "swiglu_step": ActivationKind(_swiglu_step, {"limit": 7.0}),
}


@dataclass(frozen=True, init=False, repr=False)
class Activation:
    """An activation with its parameters, such as `Activation("silu", limit=10)`. See docs/api.md for the list."""

    name: str
    _values: tuple[float, ...]

    def __init__(self, name: str, **parameters: float) -> None:
        check_choice("activation", name, ACTIVATIONS)
        defaults = ACTIVATIONS[name].defaults
        for key, value in parameters.items():
            if key not in defaults:
                takes = listed(defaults) if defaults else "no parameter"
                raise TypeError(f"activation {name}: expected {takes}, got {key}")
            if not isinstance(value, Real) or isinstance(value, bool):
                raise TypeError(f"activation {name}: expected {key} to be a number, got {value!r}")
            if not (value > 0 and (math.isfinite(value) or key == "limit")):
                raise ValueError(f"activation {name}: expected {key} to be positive and finite, got {value!r}")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "_values", tuple(float(value) for value in {**defaults, **parameters}.values()))

    @property
    def parameters(self) -> Mapping[str, float]:
        return MappingProxyType(dict(zip(ACTIVATIONS[self.name].defaults, self._values, strict=True)))

    def __repr__(self) -> str:
        keywords = "".join(f", {key}={value}" for key, value in self.parameters.items())
        return f"Activation({self.name!r}{keywords})"
