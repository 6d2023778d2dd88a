"""Gives a `hybrid` server the sizes that `moe-plugin plan` would print. The engines' own suit experts on GPUs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from moe_plugin.log import log
from moe_plugin.planning.architecture import Architecture
from moe_plugin.planning.command import sizing_flags
from moe_plugin.planning.model import Model
from moe_plugin.planning.plan import Request, make_plan
from moe_plugin.planning.weights import Weights
from moe_plugin.settings import Settings

_ENOUGH_RAM = 1 << 60  # a worker checks that, and no size depends on it


@dataclass(frozen=True)
class Server:
    """What the user has asked of the engine. None is for the plan to choose."""

    engine: str
    config: Mapping[str, Any]  # the model's
    vram: int  # of each rank's GPU
    context: int | None
    ranks: int
    chunk: int | None
    requests: int | None
    kv_cache: str | None = None


def takes_planned_sizes(settings: Mapping[str, Any]) -> bool:
    return bool(settings) and (chosen := Settings.parse(settings)).placement == "hybrid" and not chosen.uses_vulkan


def planned_flags(server: Server, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Empty if the config cannot be planned from."""
    try:
        architecture = Architecture.parse(server.config)
        request = Request(
            Model("", architecture, Weights.calculate(architecture), "config"),
            server.engine,
            _ENOUGH_RAM,
            server.vram,
            server.context or architecture.config.longest_context,
            server.ranks,
            Settings.parse(settings).quantize,
            kv_cache=server.kv_cache,
            chunk=server.chunk,
            requests=server.requests,
        )
        flags = sizing_flags(plan := make_plan(request, checks_request=False))
    except ValueError as error:
        log.info("the engine keeps its own sizes, since the model's config cannot be planned from: %s", error)
        return {}
    if not plan.fits:  # SGLang would insist on these states, and otherwise makes do with what there is
        flags.pop("--max-mamba-cache-size", None)
    return flags


def report(flags: Mapping[str, Any]) -> None:
    if flags:
        taken = " ".join(f"{flag} {value}" for flag, value in flags.items())
        log.info("taking the plan's %s; give any of them to choose otherwise", taken)
