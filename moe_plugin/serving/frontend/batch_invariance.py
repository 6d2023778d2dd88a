"""Honours an engine's promise that a request's numbers do not depend on the requests that are batched with it.

The CPU's kernels keep that promise at any batch size, except on AMX. A GPU has other kernels for few tokens than for
many, and they round differently.
"""

import math
from collections.abc import Iterable

from moe_plugin.backends.base import Layer
from moe_plugin.host.tiers import candidate_tiers
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.util.errors import PluginError

_VARYING_TIER = "amx"


def require_possible(settings: Settings, flag: str) -> None:
    """Raise unless the user's settings allow it. `flag` is the engine's option that asks for it."""
    if settings.placement != "cpu":
        raise PluginError(
            f"moe-plugin: {flag} cannot be honoured with --moe-placement {settings.placement}, because the last bits "
            f"that a GPU's experts give depend on the size of the batch. Use --moe-placement cpu, or drop {flag}."
        )
    if settings.isa == _VARYING_TIER:
        raise PluginError(
            f"moe-plugin: {flag} cannot be honoured with --moe-isa {_VARYING_TIER}, whose last bits depend on the "
            "size of the batch. Drop one of them."
        )


def adjusted(settings: Settings) -> Settings:
    """Return the settings with those defaults replaced that would follow a batch's size or a measurement."""
    changes = {}
    tiers = [tier.name for tier in candidate_tiers(settings.isa)]
    if tiers[0] == _VARYING_TIER:
        changes["isa"] = tiers[1]
    if settings.recode == "auto":
        changes["recode"] = "off"
    return settings.model_copy(update=changes)


def stop_streaming(layers: Iterable[Layer]) -> None:
    """Keep long prompts on the CPU too, where the GPU would take their busiest experts."""
    for layer in layers:
        layer.break_even_routes = math.inf
