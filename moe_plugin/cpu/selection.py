"""Chooses the best tier that builds and that computes the right numbers on this very machine."""

import dataclasses
import functools
import math

import torch

from moe_plugin import reference, samples
from moe_plugin.activation import Activation
from moe_plugin.cpu.layer import CpuLayer
from moe_plugin.errors import BuildError, PluginError
from moe_plugin.formats import TILE_ROWS
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.log import log
from moe_plugin.machine.tiers import Tier, candidate_tiers
from moe_plugin.native import libraries
from moe_plugin.weight import Encoding

TOLERANCE = {"fast": 2e-2, "precise": 5e-3}

_SIZE = 256  # a whole number of every format's blocks
# Routes to each expert: enough to take every variant of the decode path, and the prefill path.
_ROUTE_COUNTS = (*range(1, 11), 21)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that decides which code a layer runs."""

    encodings: tuple[Encoding | None, ...]  # gate, up, down
    activation: str  # its parameters choose no code, and extreme ones would only magnify rounding errors
    precision: str
    weight_on_input: bool = False


class _PoisonedLayer(CpuLayer):
    poison = True


def choose_tier(definition: LayerDefinition, precision: str, isa: str | None) -> Tier:
    encodings = tuple(_shrunk(weight._encoding) if weight else None for weight in definition.projections)
    recipe = Recipe(encodings, definition.activation.name, precision, definition.weight_on_input)
    return first_sound_tier(recipe, tuple(candidate_tiers(isa)))


@functools.cache
def first_sound_tier(recipe: Recipe, tiers: tuple[Tier, ...]) -> Tier:
    tier, *others = tiers
    try:
        libraries.load(libraries.needed_for(tier, (encoding.codec for encoding in recipe.encodings if encoding)))
        _check(recipe, tier)
    except (BuildError, _WrongResultError) as error:
        if not others:
            raise
        # Only once it is known to help: a missing compiler, say, fails every tier alike.
        fallback = first_sound_tier(recipe, tuple(others))
        log.warning("using the slower %s kernels, because %s", fallback.name, error)
        return fallback
    return tier


class _WrongResultError(PluginError):
    pass


def _shrunk(encoding: Encoding) -> Encoding:
    """Blocks that span whole rows become ones that suit the small layer of the check."""
    if encoding.block is None or encoding.block == samples.usual_encoding(encoding.format).block:
        return encoding
    rows, columns = encoding.block
    columns = columns if _SIZE % columns == 0 and columns >= 32 else _SIZE
    return dataclasses.replace(encoding, block=(rows if rows == 1 else TILE_ROWS, columns))


def _check(recipe: Recipe, tier: Tier) -> None:
    generator = torch.Generator().manual_seed(0)
    experts = len(_ROUTE_COUNTS)
    with torch.device("cpu"):
        gate, up, down = (
            samples.random_weight(encoding, experts, _SIZE, _SIZE, generator, distinct=2) if encoding else None
            for encoding in recipe.encodings
        )
        assert up and down
        definition = LayerDefinition(gate, up, down, Activation(recipe.activation), recipe.weight_on_input)
        ids = torch.tensor([*(e for e, count in enumerate(_ROUTE_COUNTS) for _ in range(count)), -1, experts]).view(
            -1, 2
        )
        x = torch.randn(len(ids), _SIZE, generator=generator, dtype=torch.float32)
        weights = 0.5 + torch.rand(ids.shape, generator=generator, dtype=torch.float32)
        x[-1] = weights[-1] = math.nan
        actual = _PoisonedLayer(definition, tier, recipe.precision, threads=2)(x, ids, weights)
        error = reference.relative_error(actual, reference.forward(definition, x, ids, weights))
    if not error <= TOLERANCE[recipe.precision]:
        raise _WrongResultError(
            f"the kernel {definition.format_names}/{tier.name}/{recipe.precision} failed its start-up check, with an "
            f"error of {error:.2g} where {TOLERANCE[recipe.precision]} is allowed. That points to the compiler or the "
            "hardware: set CXX to another compiler, and report it with the output of `moe-plugin doctor`."
        )
