"""The layer on which every kernel is checked, on the user's own hardware, before it is trusted.

It has the formats, the width and the dtype of the layer that is to run, with few experts of few rows.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from moe_plugin.backends.base import Layer, LayerConfig, Options
from moe_plugin.core import reference, samples
from moe_plugin.core.activation import Activation
from moe_plugin.core.formats import FORMATS, STEP_COLUMNS, TILE_ROWS
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.weight import Encoding, Weight
from moe_plugin.util.errors import PluginError

TOLERANCE = {"fast": 2e-2, "precise": 5e-3}
EVERY_DTYPE = (torch.float32, torch.bfloat16, torch.float16)
MAX_WIDTH = 16384  # a wider layer is checked at this width

_SIZE = 256  # the intermediate size, and the least width: a whole number of every format's blocks
# Routes to each expert: enough to take every variant of the decode path, and the prefill path.
ROUTE_COUNTS = (*range(1, 11), 21)
CHECK_TOKENS = sum(ROUTE_COUNTS) // 2 + 1

Decoded = dict[Weight, list[torch.Tensor]]  # each expert's matrix in float64


class FailedCheckError(PluginError):
    """A kernel gave a wrong number in its check, or could not run."""


@dataclasses.dataclass(frozen=True)
class KernelChoice:
    """Everything that decides which code a layer runs."""

    encodings: tuple[Encoding | None, ...]  # gate, up, down
    activation: str  # its parameters choose no code, and extreme ones would only magnify rounding errors
    precision: str
    weight_on_input: bool = False
    width: int = _SIZE
    dtypes: tuple[torch.dtype, ...] = EVERY_DTYPE  # of the inputs

    @classmethod
    def of(
        cls, layer: LayerDefinition | LayerConfig, options: Options, encodings: Sequence[Encoding | None] = ()
    ) -> Self:
        gate, up, down = encodings or layer.encodings
        width = checked_width(layer.width)
        is_real_width = width == layer.width
        return cls(
            encodings=(fitted(gate, is_real_width), fitted(up, is_real_width), fitted(down, keeps_columns=False)),
            activation=layer.activation.name,
            precision=options.precision,
            weight_on_input=layer.weight_on_input,
            width=width,
            dtypes=(options.dtype,) if options.dtype else EVERY_DTYPE,
        )


def usual_kernels() -> KernelChoice:
    """Return the kernels that `doctor` tries: int4, at the width of Qwen3-30B."""
    encodings = (samples.usual_encoding(FORMATS["int4"]),) * 3
    return KernelChoice(encodings, "silu", "fast", width=min(2048, MAX_WIDTH))


def checked_width(width: int) -> int:
    """Return the width at which a layer of that width is checked."""
    return min(max(width, _SIZE), MAX_WIDTH)


def fitted(encoding: Encoding | None, keeps_columns: bool) -> Encoding | None:
    """Return the encoding with blocks that suit the check's matrix, where they span whole rows or columns."""
    if encoding is None or encoding.block is None:
        return encoding
    rows, columns = encoding.block
    suits_the_size = _SIZE % columns == 0 and (columns >= STEP_COLUMNS or not encoding.format.multiplies_floats)
    if not keeps_columns and not suits_the_size:
        columns = STEP_COLUMNS // 2 if encoding.is_narrow else _SIZE
    return dataclasses.replace(encoding, block=(1 if rows == 1 else TILE_ROWS, columns))


class CheckedBatch(NamedTuple):
    """The arguments of a layer, and the output that float64 gives."""

    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    expected: torch.Tensor


class KernelCheck:
    """A layer of random weights, and a batch for each dtype. A batch's last row is padding."""

    def __init__(self, choice: KernelChoice) -> None:
        self.choice = choice
        generator = torch.Generator().manual_seed(0)
        with torch.device("cpu"):
            self.definition, decoded = _random_layer(choice, generator)
            self._batches = _random_batches(self.definition, decoded, choice.dtypes, generator)

    def batch(self, dtype: torch.dtype, tokens: int, first: int = 0) -> CheckedBatch:
        """Return that many rows, from the row `first` on, and round again."""
        rows = torch.arange(first, first + tokens, device="cpu") % CHECK_TOKENS
        return CheckedBatch(*(tensor[rows] for tensor in self._batches[dtype]))

    def verify(self, layer: Layer, token_counts: Sequence[int], remedy: str) -> None:
        """Run the whole batch through the layer in calls of each size. The dtypes take turns."""
        runs = max(len(token_counts), len(self.choice.dtypes))
        cases = zip(itertools.cycle(token_counts), itertools.cycle(self.choice.dtypes))
        for tokens, dtype in itertools.islice(cases, runs):
            *arguments, expected = self.batch(dtype, max(tokens, CHECK_TOKENS))
            calls = zip(*(tensor.split(tokens) for tensor in arguments), strict=True)
            actual = torch.cat([layer(*call) for call in calls])
            self.compare(layer, actual, expected, f"for {tokens} tokens of {dtype}", remedy)

    def compare(self, layer: Layer, actual: torch.Tensor, expected: torch.Tensor, case: str, remedy: str) -> None:
        """Raise FailedCheckError unless the output is within the tolerance."""
        require_agreement(layer.kernel, actual, expected, self.choice.precision, case, remedy)


def require_agreement(
    kernel: str, actual: torch.Tensor, expected: torch.Tensor, precision: str, case: str, remedy: str
) -> None:
    """Raise FailedCheckError unless a kernel's output is within the tolerance of that precision."""
    allowed = TOLERANCE[precision]
    error = reference.relative_error(actual, expected)
    if not error <= allowed:
        raise FailedCheckError(
            f"the kernel {kernel} failed its start-up check {case}, with an error of {error:.2g} where "
            f"{allowed} is allowed. That points to the compiler or the hardware: {remedy}."
        )


# The CPU and a GPU check the same choice one after the other, and a model has few choices.
check_for = functools.lru_cache(maxsize=16)(KernelCheck)


def random_inputs(tokens: int, width: int, generator: torch.Generator) -> torch.Tensor:
    """Return inputs for a check, of which some rows have an outlier."""
    x = torch.randn(tokens, width, generator=generator, dtype=torch.float32)
    x[1::8] /= 8
    x[1::8, 37] = 16  # so large that its neighbours get a second term
    return x


def _random_layer(choice: KernelChoice, generator: torch.Generator) -> tuple[LayerDefinition, Decoded]:
    decoded: Decoded = {}

    def projection(encoding: Encoding | None, rows: int, columns: int) -> Weight | None:
        """The experts are overlapping runs of one matrix's rows, since decoding is most of the check's time."""
        if encoding is None:
            return None
        starts = range(0, TILE_ROWS * len(ROUTE_COUNTS), TILE_ROWS)
        whole = samples.random_weight(encoding, 1, starts[-1] + rows, columns, generator)
        values = reference.dequantize(whole, 0)
        weight = samples.runs_of_rows(whole, starts, rows)
        decoded[weight] = [values[start : start + rows] for start in starts]
        return weight

    gate = projection(choice.encodings[0], _SIZE, choice.width)
    up = projection(choice.encodings[1], _SIZE, choice.width)
    down = projection(choice.encodings[2], choice.width, _SIZE)
    assert up and down
    return LayerDefinition(gate, up, down, Activation(choice.activation), choice.weight_on_input), decoded


def _random_batches(
    layer: LayerDefinition, decoded: Decoded, dtypes: Sequence[torch.dtype], generator: torch.Generator
) -> dict[torch.dtype, CheckedBatch]:
    routes = [expert for expert, count in enumerate(ROUTE_COUNTS) for _ in range(count)]
    ids = torch.tensor([*routes, -1, layer.experts]).view(-1, 2)
    x = random_inputs(len(ids), layer.width, generator)
    weights = 0.5 + torch.rand(ids.shape, generator=generator, dtype=torch.float32)
    x[-1] = math.nan
    weights[-1] = math.nan

    def matrix_of(weight: Weight, expert: int) -> torch.Tensor:
        return decoded[weight][expert]

    def batch_in(dtype: torch.dtype) -> CheckedBatch:
        expected = reference.forward(layer, x.to(dtype), ids, weights, matrix_of=matrix_of)
        return CheckedBatch(x.to(dtype), ids, weights, expected)

    return {dtype: batch_in(dtype) for dtype in dtypes}
