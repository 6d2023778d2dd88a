"""Chooses the best tier that builds and that computes the right numbers on this very machine."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from moe_plugin.backends.base import LayerConfig, Options
from moe_plugin.backends.checks.experts import CHECK_TOKENS, ExpertsChoice, check_for
from moe_plugin.backends.checks.matrix import MatrixCheck, MatrixChoice
from moe_plugin.backends.checks.tolerance import FailedCheckError
from moe_plugin.backends.cpu.backend import CpuBackend
from moe_plugin.backends.cpu.experts import CpuLayer
from moe_plugin.backends.cpu.linear import CpuLinear
from moe_plugin.backends.packing.experts import describe, lay_out, pack
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.weight import Encoding, Weight
from moe_plugin.host.cores import Cores
from moe_plugin.host.tiers import Tier, candidate_tiers
from moe_plugin.util.errors import BuildError, MachineError
from moe_plugin.util.log import log

_FEW_TOKENS = 8
_REMEDY = "set CXX to another compiler, and report it with the output of `moe-plugin doctor`"


def configure(definition: LayerDefinition, options: Options) -> LayerConfig:
    """Return a layer's config, with the CPU's kernels compiled and checked. Meta tensors will do."""
    choice = ExpertsChoice.of(definition, options)
    tiers = tuple(candidate_tiers(options.isa))
    return describe(definition, first_sound_tier(choice, tiers, options.cores), options)


def reconfigure(config: LayerConfig, encodings: Sequence[Encoding | None]) -> LayerConfig:
    """Return the config of the same layer in other encodings, with its kernels compiled and checked."""
    options = config.options
    up = config.layout.up
    choice = ExpertsChoice.of(config, options, encodings)
    tier = first_sound_tier(choice, tuple(candidate_tiers(options.isa)), options.cores)
    return dataclasses.replace(config, layout=lay_out(encodings, up.rows, up.columns, tier), tier=tier)


def tier_for_linear(weights: Sequence[Weight], options: Options) -> Tier:
    """Return the best tier that passes the check of each of these matrices. Meta tensors will do."""
    choices = tuple(dict.fromkeys(MatrixChoice.of_weight(weight, options) for weight in weights))
    return first_sound_tier_for_matrices(choices, tuple(candidate_tiers(options.isa)), options.cores)


@functools.cache
def first_sound_tier(choice: ExpertsChoice, tiers: tuple[Tier, ...], cores: Cores) -> Tier:
    """Return the first tier that builds and passes the check at start."""
    return _first_passing(tiers, lambda tier: _check(choice, tier, cores))


@functools.cache
def first_sound_tier_for_matrices(choices: tuple[MatrixChoice, ...], tiers: tuple[Tier, ...], cores: Cores) -> Tier:
    return _first_passing(tiers, lambda tier: _check_matrices(choices, tier, cores))


def _first_passing(tiers: Sequence[Tier], check: Callable[[Tier], None]) -> Tier:
    tier, *others = tiers
    try:
        check(tier)
    except (BuildError, FailedCheckError) as error:
        if not others or isinstance(error, MachineError):
            raise
        # The warning waits until the fallback is known to help: a missing compiler, say, fails every tier alike.
        fallback = _first_passing(others, check)
        log.warning("using the slower %s kernels, because %s", fallback.name, error)
        return fallback
    return tier


def _check_matrices(choices: Sequence[MatrixChoice], tier: Tier, cores: Cores) -> None:
    for choice in choices:
        check = MatrixCheck(choice)
        layer = CpuLinear([check.weight], tier, Options(choice.precision, threads=2, cores=cores, poison=True))
        check.verify(layer, layer.kernel, _REMEDY)
        check.verify_rows(layer.rows, layer.kernel, _REMEDY)


def _check(choice: ExpertsChoice, tier: Tier, cores: Cores) -> None:
    check = check_for(choice)
    config = describe(check.definition, tier, Options(choice.up.precision, threads=2, cores=cores, poison=True))
    layer = CpuLayer(CpuBackend.open().prepare(config), pack(check.definition, config, range(config.experts)))
    check.verify(layer, [CHECK_TOKENS, _FEW_TOKENS], _REMEDY)
