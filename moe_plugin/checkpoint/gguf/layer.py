"""The tensors of one layer's experts in a GGUF file, checked against the sizes that a model needs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from moe_plugin.checkpoint.gguf.file import GgufError, GgufIndex, GgufTensor

_DIMENSIONS = {"weight": 3, "bias": 2, "scale": 1}


@dataclass(frozen=True)
class ExpectedExperts:
    """What a model needs of a layer, on all its ranks together."""

    experts: int
    shapes: Mapping[str, tuple[int, int]]  # the rows and columns of gate, up and down; gate may be missing
    has_bias: bool
    model_layers: int | None


class GgufLayer:
    """One layer's tensors of experts. Making it raises unless they are as the model needs them.

    A server and a plan both make one for each layer, so they refuse the same files.
    """

    def __init__(self, file: GgufIndex, layer: int, needs: ExpectedExperts) -> None:
        self._file = file
        self._block = f"blk.{layer}"
        self._needs = needs
        if needs.model_layers and file.layer_counts and needs.model_layers not in file.layer_counts:
            raise self.another_model(f"it has {min(file.layer_counts)} layers, and the model {needs.model_layers}")
        file.check_experts(lambda block: block == layer)
        self.tensor("down", "weight")
        gates = (f"{self._block}.ffn_{name}_exps.weight" for name in ("gate", "gate_up"))
        if "gate" not in needs.shapes and any(name in file.tensors for name in gates):
            raise self.another_model("its experts have a gate, and the model's do not")
        for projection in needs.shapes:
            for kind in _DIMENSIONS:
                self.tensor(projection, kind)

    def another_model(self, reason: str) -> GgufError:
        """Return the error for a file that was made from another model."""
        remedy = "Use a file made from the model that you serve."
        return self._file.error(f"is another model's file, {self._file.description}: {reason}. {remedy}")

    def tensor(self, projection: str, kind: str) -> GgufTensor | None:
        """Return a projection's weight, bias or scale, for all experts and ranks. It may hold both gate and up."""
        tensors = self._file.tensors
        is_fused = projection != "down" and f"{self._block}.ffn_gate_up_exps.{kind}" in tensors
        name = f"{self._block}.ffn_{'gate_up' if is_fused else projection}_exps.{kind}"
        if name not in tensors:
            if kind == "weight" or (kind == "bias" and self._needs.has_bias):
                raise self.another_model(f"it lacks {name}")
            return None
        rows, columns = self._needs.shapes[projection]
        shape = (self._needs.experts, 2 * rows if is_fused else rows, columns)[: _DIMENSIONS[kind]]
        if tensors[name].shape != shape:
            raise self.another_model(f"{name} is {list(tensors[name].shape)}, and the model needs {list(shape)}")
        return tensors[name]


def runs_of(down: GgufTensor) -> int:
    """Return the number of equal runs of columns between which ranks can cut a down projection."""
    assert down.format
    columns = down.shape[-1]
    return columns // math.lcm(down.format.unit_columns, math.gcd(columns, 32))
