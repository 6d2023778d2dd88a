"""The layer that is timed, and what every device's benchmark does with it."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from moe_plugin.backends.base import Backend
from moe_plugin.core import reference, samples
from moe_plugin.core.activation import Activation
from moe_plugin.core.formats import Format
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.weight import Encoding
from moe_plugin.experts import Experts


@dataclass(frozen=True)
class Shape:
    """The sizes of a layer that is timed."""

    experts: int
    top_k: int
    width: int
    intermediate: int


SHAPES = {
    "qwen3-30b-a3b": Shape(128, 8, 2048, 768),
    "kimi-k2": Shape(48, 8, 7168, 2048),  # an eighth of its experts, so that every format fits a small machine
    "granite-1b": Shape(32, 8, 1024, 512),
}


@dataclass(frozen=True)
class Rates:
    """A layer's speed at one number of tokens, as medians over the rounds.

    A ratio in a subclass is the median of the rounds' ratios.
    """

    tokens: int
    ms: float
    gb_per_s: float
    gop_per_s: float


@dataclass(frozen=True)
class Result(ABC):
    """What a benchmark of one layer has found, on any device."""

    kernel: str
    bytes_held: int
    error: float

    @abstractmethod
    def describe(self, shape: str, device: str) -> tuple[str, list[dict[str, str]], str]:
        """Return a heading, the rows of a table, and a closing line."""


def grouped(
    format: Format, group: int | None = None, has_zero_points: bool = False, is_recoded: bool = False
) -> Encoding:
    """Return the format's usual encoding, with the changes that were asked for."""
    if has_zero_points and not format.zero_point_codec:
        raise ValueError(f"--zero-points: format {format.name} has none. Leave it out, or choose int4 or int8.")
    if group and not format.scales:
        raise ValueError(f"--group: format {format.name} has no groups to choose. Leave it out.")
    usual = samples.usual_encoding(format).recoded if is_recoded else samples.usual_encoding(format)
    return dataclasses.replace(usual, block=(1, group) if group else usual.block, has_zero_point=has_zero_points)


def random_layer(format: Format | Encoding, shape: Shape, generator: torch.Generator) -> LayerDefinition:
    encoding = format if isinstance(format, Encoding) else samples.usual_encoding(format)
    sizes = (shape.intermediate, shape.width)
    gate, up, down = (
        samples.random_weight(encoding, shape.experts, rows, columns, generator, distinct=2)
        for rows, columns in (sizes, sizes, sizes[::-1])
    )
    return LayerDefinition(gate, up, down, Activation("silu"))


class LayerBench(ABC):
    """A benchmark of one random layer. Each kind of device has a subclass."""

    def __init__(
        self,
        backend: Backend,
        format: Format | Encoding,
        shape: Shape,
        precision: str,
        threads: int | None,
        isa: str | None,
    ) -> None:
        self._backend = backend
        self._shape = shape
        self._generator = torch.Generator().manual_seed(0)
        layer = random_layer(format, shape, self._generator)
        self._definition = layer
        options = {"precision": precision, "threads": threads, "isa": isa, "device": backend.argument}
        self._build = functools.partial(Experts, gate=layer.gate, up=layer.up, down=layer.down, **options)  # type: ignore[arg-type]
        self._experts = self._build()

    @abstractmethod
    def run(self, token_counts: Sequence[int], rounds: int) -> Result: ...

    def _inputs(self, tokens: int) -> torch.Tensor:
        return torch.randn(tokens, self._shape.width, generator=self._generator).bfloat16().to(self._backend.device)

    def _error(self) -> float:
        """Return the layer's relative error against the reference, on a few tokens."""
        x = self._inputs(8).cpu()
        ids, weights = samples.random_routes(len(x), 2, 2, self._generator)
        return reference.relative_error(
            self._experts(x, ids, weights), reference.forward(self._definition, x, ids, weights)
        )
