"""Chooses the best tier that builds and that computes the right numbers on this very machine."""

import functools

from moe_plugin.cpu.layer import PoisonedLayer
from moe_plugin.errors import BuildError
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.log import log
from moe_plugin.machine.tiers import Tier, candidate_tiers
from moe_plugin.native import libraries
from moe_plugin.trial import Recipe, Trial, WrongResultError


def choose_tier(definition: LayerDefinition, precision: str, isa: str | None) -> Tier:
    return first_sound_tier(Recipe.of(definition, precision), tuple(candidate_tiers(isa)))


@functools.cache
def first_sound_tier(recipe: Recipe, tiers: tuple[Tier, ...]) -> Tier:
    tier, *others = tiers
    try:
        libraries.load(libraries.needed_for(tier, (encoding.codec for encoding in recipe.encodings if encoding)))
        _check(recipe, tier)
    except (BuildError, WrongResultError) as error:
        if not others:
            raise
        # Only once it is known to help: a missing compiler, say, fails every tier alike.
        fallback = first_sound_tier(recipe, tuple(others))
        log.warning("using the slower %s kernels, because %s", fallback.name, error)
        return fallback
    return tier


def _check(recipe: Recipe, tier: Tier) -> None:
    trial = Trial(recipe)
    actual = PoisonedLayer(trial.definition, tier, recipe.precision, threads=2)(trial.x, trial.ids, trial.weights)
    trial.judge(actual, tier.name, "set CXX to another compiler, and report it with the output of `moe-plugin doctor`")
