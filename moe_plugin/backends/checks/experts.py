"""The check of a layer of experts, which is made of the check's matrices.

It runs them as a server will, so it also covers the routing, the activation and the sum.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from moe_plugin.backends.base import Layer, LayerConfig, Options
from moe_plugin.backends.checks.matrix import INPUT_COUNTS, MatrixChoice
from moe_plugin.backends.checks.tolerance import require_agreement
from moe_plugin.core import reference, samples
from moe_plugin.core.activation import Activation
from moe_plugin.core.formats import FORMATS
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.weight import Encoding, Weight

CHECK_TOKENS = sum(INPUT_COUNTS) // 2 + 1  # each has two routes, and each expert gets one of INPUT_COUNTS

Decoded = dict[Weight, list[torch.Tensor]]  # each expert's matrix in float64


@dataclasses.dataclass(frozen=True)
class ExpertsChoice:
    """Everything that decides which code a layer of experts runs."""

    gate: MatrixChoice | None
    up: MatrixChoice
    down: MatrixChoice
    activation: str  # its parameters choose no code, and extreme ones would only magnify rounding errors
    weight_on_input: bool = False

    @classmethod
    def of(
        cls, layer: LayerDefinition | LayerConfig, options: Options, encodings: Sequence[Encoding | None] = ()
    ) -> Self:
        """Return the choice for such a layer, or for one like it in other encodings."""
        gate, up, down = encodings or layer.encodings
        assert up and down
        return cls(
            gate=MatrixChoice.of(gate, layer.width, options) if gate else None,
            up=MatrixChoice.of(up, layer.width, options),
            down=MatrixChoice.of(down, None, options),
            activation=layer.activation.name,
            weight_on_input=layer.weight_on_input,
        )


def usual_choice(format_name: str = "int4", width: int = 2048, options: Options | None = None) -> ExpertsChoice:
    """Return the choice for ordinary experts of a format. The defaults are Qwen3-30B's, which `doctor` tries."""
    options = options or Options()
    encoding = samples.usual_encoding(FORMATS[format_name])
    up = MatrixChoice.of(encoding, width, options)
    return ExpertsChoice(up, up, MatrixChoice.of(encoding, None, options), "silu")


class CheckedBatch(NamedTuple):
    """The arguments of a layer, and the output that float64 gives."""

    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    expected: torch.Tensor


class ExpertsCheck:
    """A layer of random weights, and a batch for each dtype. A batch's last row is padding."""

    def __init__(self, choice: ExpertsChoice) -> None:
        self.dtypes = choice.up.dtypes
        self._precision = choice.up.precision
        generator = torch.Generator().manual_seed(0)
        with torch.device("cpu"):
            self.definition, decoded = _random_layer(choice, generator)
            self._batches = _random_batches(self.definition, decoded, choice.up, generator)

    def batch(self, dtype: torch.dtype, tokens: int, first: int = 0) -> CheckedBatch:
        """Return that many rows, from the row `first` on, and round again."""
        rows = torch.arange(first, first + tokens, device="cpu") % CHECK_TOKENS
        return CheckedBatch(*(tensor[rows] for tensor in self._batches[dtype]))

    def verify(self, layer: Layer, token_counts: Sequence[int], remedy: str) -> None:
        """Run the whole batch through the layer in calls of each size. The dtypes take turns."""
        runs = max(len(token_counts), len(self.dtypes))
        cases = zip(itertools.cycle(token_counts), itertools.cycle(self.dtypes))
        for tokens, dtype in itertools.islice(cases, runs):
            *arguments, expected = self.batch(dtype, max(tokens, CHECK_TOKENS))
            calls = zip(*(tensor.split(tokens) for tensor in arguments), strict=True)
            actual = torch.cat([layer(*call) for call in calls])
            self.compare(layer, actual, expected, f"for {tokens} tokens of {dtype}", remedy)

    def compare(self, layer: Layer, actual: torch.Tensor, expected: torch.Tensor, case: str, remedy: str) -> None:
        """Raise FailedCheckError unless the output is within the tolerance."""
        require_agreement(layer.kernel, actual, expected, self._precision, case, remedy)


# The CPU and a GPU check the same choice one after the other, and a model has few choices.
check_for = functools.lru_cache(maxsize=16)(ExpertsCheck)


def _random_layer(choice: ExpertsChoice, generator: torch.Generator) -> tuple[LayerDefinition, Decoded]:
    """Return a layer with an expert for each of INPUT_COUNTS, and its matrices in float64."""
    decoded: Decoded = {}

    def projection(matrix: MatrixChoice, rows: int) -> Weight:
        weight, values = matrix.random_matrices(len(INPUT_COUNTS), rows, generator)
        decoded[weight] = values
        return weight

    intermediate = choice.down.columns
    gate = projection(choice.gate, intermediate) if choice.gate else None
    up = projection(choice.up, intermediate)
    down = projection(choice.down, choice.up.columns)
    return LayerDefinition(gate, up, down, Activation(choice.activation), choice.weight_on_input), decoded


def _random_batches(
    layer: LayerDefinition, decoded: Decoded, up: MatrixChoice, generator: torch.Generator
) -> dict[torch.dtype, CheckedBatch]:
    """Return the same tokens in each of the choice's dtypes, with what float64 makes of them."""
    routes = [expert for expert, count in enumerate(INPUT_COUNTS) for _ in range(count)]
    ids = torch.tensor([*routes, -1, layer.experts]).view(-1, 2)
    x = up.random_inputs(len(ids), generator)
    weights = 0.5 + torch.rand(ids.shape, generator=generator, dtype=torch.float32)
    x[-1] = math.nan
    weights[-1] = math.nan

    def matrix_of(weight: Weight, expert: int) -> torch.Tensor:
        return decoded[weight][expert]

    def batch_in(dtype: torch.dtype) -> CheckedBatch:
        expected = reference.forward(layer, x.to(dtype), ids, weights, matrix_of=matrix_of)
        return CheckedBatch(x.to(dtype), ids, weights, expected)

    return {dtype: batch_in(dtype) for dtype in up.dtypes}
