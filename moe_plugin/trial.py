"""The small layer on which every kernel is checked, on the user's own hardware, before it is trusted."""

import dataclasses
import math
from typing import Self

import torch

from moe_plugin import reference, samples
from moe_plugin.activation import Activation
from moe_plugin.errors import PluginError
from moe_plugin.formats import TILE_ROWS
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.weight import Encoding

TOLERANCE = {"fast": 2e-2, "precise": 5e-3}

_SIZE = 256  # a whole number of every format's blocks
# Routes to each expert: enough to take every variant of the decode path, and the prefill path.
_ROUTE_COUNTS = (*range(1, 11), 21)


class WrongResultError(PluginError):
    pass


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that decides which code a layer runs."""

    encodings: tuple[Encoding | None, ...]  # gate, up, down
    activation: str  # its parameters choose no code, and extreme ones would only magnify rounding errors
    precision: str
    weight_on_input: bool = False

    @classmethod
    def of(cls, definition: LayerDefinition, precision: str) -> Self:
        encodings = tuple(_shrunk(weight._encoding) if weight else None for weight in definition.projections)
        return cls(encodings, definition.activation.name, precision, definition.weight_on_input)


def _shrunk(encoding: Encoding) -> Encoding:
    """Blocks that span whole rows become ones that suit the small layer."""
    if encoding.block is None or encoding.block == samples.usual_encoding(encoding.format).block:
        return encoding
    rows, columns = encoding.block
    columns = columns if _SIZE % columns == 0 and columns >= 32 else _SIZE
    return dataclasses.replace(encoding, block=(rows if rows == 1 else TILE_ROWS, columns))


class Trial:
    """A layer, and a batch whose last row is padding."""

    def __init__(self, recipe: Recipe) -> None:
        generator, experts = torch.Generator().manual_seed(0), len(_ROUTE_COUNTS)
        self._precision = recipe.precision
        with torch.device("cpu"):
            gate, up, down = (
                samples.random_weight(encoding, experts, _SIZE, _SIZE, generator, distinct=2) if encoding else None
                for encoding in recipe.encodings
            )
            assert up and down
            self.definition = LayerDefinition(gate, up, down, Activation(recipe.activation), recipe.weight_on_input)
            routes = [expert for expert, count in enumerate(_ROUTE_COUNTS) for _ in range(count)]
            self.ids = torch.tensor([*routes, -1, experts]).view(-1, 2)
            self.x = torch.randn(len(self.ids), _SIZE, generator=generator, dtype=torch.float32)
            self.weights = 0.5 + torch.rand(self.ids.shape, generator=generator, dtype=torch.float32)
            self.x[-1] = self.weights[-1] = math.nan
            self._expected = reference.forward(self.definition, self.x, self.ids, self.weights)

    def judge(self, actual: torch.Tensor, ran_on: str, remedy: str) -> None:
        error, allowed = reference.relative_error(actual, self._expected), TOLERANCE[self._precision]
        if not error <= allowed:
            raise WrongResultError(
                f"the kernel {self.definition.format_names}/{ran_on}/{self._precision} failed its start-up check, with "
                f"an error of {error:.2g} where {allowed} is allowed. That points to the compiler or the hardware: "
                f"{remedy}."
            )
