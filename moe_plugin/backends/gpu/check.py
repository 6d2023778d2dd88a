"""The check of a GPU's kernels against float64, as far as the back ends share it."""

import dataclasses
from collections.abc import Callable, Sequence

from moe_plugin.backends.base import Backend, LayerBuilder, LayerConfig, Options, Split
from moe_plugin.backends.building import build_layer, pack_and_build
from moe_plugin.backends.checks.experts import CHECK_TOKENS, ExpertsChoice, check_for, usual_choice
from moe_plugin.backends.checks.tolerance import FailedCheckError
from moe_plugin.backends.packing.experts import describe


def check_kernels(
    like: LayerConfig,
    split: Split,
    prepare: Callable[[LayerConfig, Split], LayerBuilder],
    parts: Sequence[int],
    remedy: str,
) -> None:
    """Check the kernels of such a layer against float64: with the whole batch, and in `parts` of other sizes."""
    check = check_for(ExpertsChoice.of(like, like.options))
    config = describe(check.definition, like.tier, dataclasses.replace(like.options, poison=True))
    builder = prepare(config, Split.FIXED if split is Split.ADAPTING else split)
    layer = pack_and_build(builder, check.definition, experts_for_check(config.experts, split))
    check.verify(layer, (CHECK_TOKENS, *parts), remedy)


def experts_for_check(experts: int, split: Split, first: int = 0) -> range:
    """Return those that the GPU holds in a check: all, none, or every second one from `first` on."""
    if split is Split.NONE:
        return range(experts)
    return range(0) if split is Split.HAND_OFF_ONLY else range(first, experts, 2)


def try_usual_kernels(backend: Backend) -> str:
    """Check the int4 kernels for `moe-plugin doctor`, and raise PluginError if they fail."""
    definition = check_for(usual_choice()).definition
    layer = build_layer(backend, definition, Options(threads=2, batch_tokens=CHECK_TOKENS), [0])
    if layer.failed_check:
        raise FailedCheckError(layer.failed_check)
    return "its int4 kernel and the hand-off to the CPU agree with the reference"
