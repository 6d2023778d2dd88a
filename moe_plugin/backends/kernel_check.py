"""The small layer on which every kernel is checked, on the user's own hardware, before it is trusted."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import torch

from moe_plugin.backends.base import Layer, LayerConfig
from moe_plugin.core import reference, samples
from moe_plugin.core.activation import Activation
from moe_plugin.core.formats import FORMATS, STEP_COLUMNS, TILE_ROWS
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.weight import Encoding
from moe_plugin.util.errors import PluginError

TOLERANCE = {"fast": 2e-2, "precise": 5e-3}

_SIZE = 256  # a whole number of every format's blocks
# Routes to each expert: enough to take every variant of the decode path, and the prefill path.
_ROUTE_COUNTS = (*range(1, 11), 21)
CHECK_TOKENS = sum(_ROUTE_COUNTS) // 2 + 1


class WrongResultError(PluginError):
    pass


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    """All that decides which code a layer runs."""

    encodings: tuple[Encoding | None, ...]  # gate, up, down
    activation: str  # its parameters choose no code, and extreme ones would only magnify rounding errors
    precision: str
    weight_on_input: bool = False

    @classmethod
    def of(
        cls, layer: LayerDefinition | LayerConfig, precision: str, encodings: Sequence[Encoding | None] = ()
    ) -> Self:
        shrunk = tuple(encoding and _shrunk(encoding) for encoding in encodings or layer.encodings)
        return cls(shrunk, layer.activation.name, precision, layer.weight_on_input)


USUAL_KERNELS = KernelChoice((samples.usual_encoding(FORMATS["int4"]),) * 3, "silu", "fast")  # what `doctor` tries


def _shrunk(encoding: Encoding) -> Encoding:
    """Blocks that span whole rows become ones that suit the small layer."""
    if encoding.block is None or encoding.block == samples.usual_encoding(encoding.format).block:
        return encoding
    if encoding.is_narrow:
        return dataclasses.replace(encoding, block=(1, STEP_COLUMNS // 2))
    rows, columns = encoding.block
    columns = columns if _SIZE % columns == 0 and columns >= 32 else _SIZE
    return dataclasses.replace(encoding, block=(rows if rows == 1 else TILE_ROWS, columns))


class KernelCheck:
    """A small layer, a batch whose last row is padding, and the output that float64 gives."""

    def __init__(self, choice: KernelChoice) -> None:
        generator, experts = torch.Generator().manual_seed(0), len(_ROUTE_COUNTS)
        self._precision = choice.precision
        with torch.device("cpu"):
            gate, up, down = (
                samples.random_weight(encoding, experts, _SIZE, _SIZE, generator, distinct=2) if encoding else None
                for encoding in choice.encodings
            )
            assert up and down
            self.definition = LayerDefinition(gate, up, down, Activation(choice.activation), choice.weight_on_input)
            routes = [expert for expert, count in enumerate(_ROUTE_COUNTS) for _ in range(count)]
            self.ids = torch.tensor([*routes, -1, experts]).view(-1, 2)
            self.x = torch.randn(len(self.ids), _SIZE, generator=generator, dtype=torch.float32)
            self.weights = 0.5 + torch.rand(self.ids.shape, generator=generator, dtype=torch.float32)
            self.x[1::8] /= 8
            self.x[1::8, 37] = 16  # so large that its neighbours get a second term
            self.x[-1] = self.weights[-1] = math.nan
            self._expected = reference.forward(self.definition, self.x, self.ids, self.weights)

    def verify(self, layer: Layer, token_counts: Sequence[int], remedy: str) -> None:
        """Runs the batch through the layer, in parts of each size. For larger ones, it is repeated."""
        allowed = TOLERANCE[self._precision]
        for tokens in token_counts:
            whole = (self.x, self.ids, self.weights, self._expected)
            *inputs, expected = (each.repeat(max(tokens // len(self.x), 1), 1) for each in whole)
            actual = torch.cat([layer(*part) for part in zip(*(each.split(tokens) for each in inputs), strict=True)])
            if not (error := reference.relative_error(actual, expected)) <= allowed:
                raise WrongResultError(
                    f"the kernel {layer.kernel} failed its start-up check, with an error of {error:.2g} where "
                    f"{allowed} is allowed. That points to the compiler or the hardware: {remedy}."
                )
