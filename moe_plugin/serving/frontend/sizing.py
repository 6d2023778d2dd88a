"""Gives a `hybrid` server the sizes that `moe-plugin plan` would print. The engines' defaults suit experts on GPUs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from moe_plugin.checkpoint.gguf.source import open_file
from moe_plugin.engines.base import Engine
from moe_plugin.model.architecture import Architecture
from moe_plugin.model.gguf_model import sizes_in_file
from moe_plugin.model.model import Model
from moe_plugin.model.sizes import WeightSizes
from moe_plugin.planning.choice import make_plan
from moe_plugin.planning.request import Request
from moe_plugin.serving.frontend.settings import EXPAND, Settings
from moe_plugin.util.log import log

_ENOUGH_RAM = 1 << 60  # a worker checks that, and no size depends on it
_AMPLE_VRAM = 1 << 50


@dataclass(frozen=True)
class Server:
    """What the user has asked of the engine. None is for the plan to choose."""

    engine: Engine
    config: Mapping[str, Any]  # the model's
    vram: int  # of the smallest GPU on this host
    context: int | None
    ranks: int
    chunk: int | None
    requests: int | None
    kv_cache: str | None = None
    stages: int = 1
    spans_hosts: bool = False
    takes_images: bool = True
    draft_tokens: int = 0  # that the model's own MTP layers guess


def takes_planned_sizes(settings: Mapping[str, Any]) -> bool:
    """Return whether the settings ask for hybrid placement on the engine's own GPU."""
    if not settings:
        return False
    chosen = Settings.parse(settings)
    return chosen.placement == "hybrid" and chosen.uses_engines_gpu


def planned_flags(server: Server, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the engine's flags for the plan's sizes, or none if the config cannot be planned from.

    Every host works these out for itself, and its ranks must get what the others' get. So with several, none may
    depend on a GPU.
    """
    chosen = Settings.parse(settings)
    try:
        architecture = Architecture.parse(server.config)
        if chosen.gguf and chosen.dense != EXPAND:
            sizes = sizes_in_file(architecture, open_file(chosen.gguf))
        else:
            sizes = WeightSizes.calculate(architecture)
        request = Request(
            Model("", architecture, sizes, "config"),
            server.engine,
            _ENOUGH_RAM,
            (_AMPLE_VRAM if server.spans_hosts else server.vram,) * server.ranks * server.stages,
            server.context or architecture.config.longest_context,
            server.ranks,
            chosen.quantize,
            None if chosen.dense == EXPAND or sizes.has_packed_dense else chosen.dense,
            kv_cache=server.kv_cache,
            chunk=server.chunk,
            requests=server.requests,
            drafts=bool(server.draft_tokens),
            draft_tokens=server.draft_tokens,
            stages=server.stages,
            takes_images=server.takes_images,
        )
        plan = make_plan(request, checks_request=False)
        if not (plan.fits or server.requests):
            plan = make_plan(replace(request, requests=1), checks_request=False)
    except ValueError as error:
        log.info("the engine keeps its own sizes, since the model's config cannot be planned from: %s", error)
        return {}
    flags = server.engine.sizing_flags(plan.work, plan.smallest_vram)
    if server.spans_hosts:
        flags.pop("--mem-fraction-static", None)
    if not plan.fits:  # SGLang would insist on these states, and otherwise makes do with what there is
        flags.pop("--max-mamba-cache-size", None)
    return flags


def report(flags: Mapping[str, Any]) -> None:
    """Log the plan's flags that were taken."""
    if flags:
        taken = " ".join(f"{flag} {value}" for flag, value in flags.items())
        log.info("taking the plan's %s; give any of them to choose otherwise", taken)
