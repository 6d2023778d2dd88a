"""Decides what goes where on a machine."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Literal

from moe_plugin.backends import registry
from moe_plugin.backends.base import Split
from moe_plugin.checkpoint.sizes import DENSE, EXPERTS, TABLES, TOWERS, ExpertBytes
from moe_plugin.core.quantizing import GROUP, SOURCE_FORMATS
from moe_plugin.engines.workload import (
    ACTIVATIONS,
    BUFFERS,
    CONTEXT,
    CONTEXT_BYTES,
    DRAFT,
    GPU_HOST_BYTES,
    KV_CACHE,
    MARGIN,
    MARGIN_BYTES,
    PAGE_TABLES,
    Workload,
)
from moe_plugin.planning import refusals
from moe_plugin.planning.request import Request
from moe_plugin.storage import budget as store_budget
from moe_plugin.util.budget import Budget, Needs, spread

ENGINE, LOADING = "engine's processes", "room to load"
SCRATCH, RESERVE, ROTARY = "scratch of long prompts", "reserve", "rotary tables"
REQUESTS = 16  # at once. An engine's own default is meant for experts on GPUs, and costs VRAM.
_FEWER_REQUESTS = (8, 4, 2, 1)

_LEAST_CHUNK, _MOST_CHUNK = 2048, 16384
_STREAMED_ROUTES = 256  # to the average expert. Copying one over PCIe takes as long as a few dozen on a server's CPU.


@dataclass(frozen=True)
class Plan:
    request: Request
    work: Workload
    placement: Literal["cpu", "gpu", "hybrid"]
    adapts: bool
    routed: list[ExpertBytes]  # as they are served
    gpu_experts: list[int]  # by layer
    ram: Budget
    vram: Budget  # of each GPU
    disk: Budget = field(default_factory=lambda: Budget(0, {}))

    @property
    def fits(self) -> bool:
        return self.fits_in_memory and not self.disk.short

    @property
    def fits_in_memory(self) -> bool:
        return not (self.ram.short or self.vram.short)

    @property
    def bytes_only_on_disk(self) -> int:
        held = self.ram.needs[EXPERTS] + self.request.ranks * self.vram.needs.get(EXPERTS, 0)
        return max(self.disk.needed - held, 0)

    @property
    def command(self) -> list[str]:
        """The words that start a server as planned."""
        request, model, store = self.request, self.request.model, self.request.store
        flags = {
            "--host": "127.0.0.1",
            "--moe-placement": self.placement,
            "--moe-adapt": "off" if self.placement == "hybrid" and not self.adapts else None,
            "--moe-quantize": request.quantize,
            "--moe-gguf": model.gguf,
            "--moe-store": store and store.folder,
            "--moe-ram": f"{-(-self.ram.needs[EXPERTS] >> 20)}MiB" if store and store.names_ram else None,
            "--tensor-parallel-size": request.ranks if request.ranks > 1 else None,
            **request.engine.flags(self.work, self.vram, has_fp8_dense=bool(request.dense)),
        }
        words = [str(word) for flag, value in flags.items() if value is not None for word in (flag, value)]
        has_own_code = bool(model.architecture.config.auto_map)
        return [*request.engine.command, model.name, *words, *["--trust-remote-code"] * has_own_code]


def make_plan(request: Request, checks_request: bool = True) -> Plan:
    """The fastest arrangement that fits, or else the one that needs the least."""
    if not request.model.weights.routed:
        raise ValueError("it has no routed experts")
    if checks_request:
        refusals.check(request)
    routed = [_as_served(layer, request) for layer in request.routed]
    if not request.vram:
        return _on_the_cpu(request, routed)
    plan = _fastest_with_a_gpu(request, routed)
    if plan.vram.short and plan.work.state_bytes and not request.requests:  # each request has Mamba states of its own
        fewer = (_fastest_with_a_gpu(dataclasses.replace(request, requests=count), routed) for count in _FEWER_REQUESTS)
        return next((each for each in fewer if not each.vram.short), plan)
    return plan


def _fastest_with_a_gpu(request: Request, routed: list[ExpertBytes]) -> Plan:
    for chunk in _chunks(request):
        if (plan := _with_a_gpu(request, routed, chunk, "gpu")).fits_in_memory:
            return plan
    for chunk in _chunks(request):
        for adapts in (True, False):
            plan = _with_a_gpu(request, routed, chunk, "hybrid", adapts)
            if plan.fits_in_memory and any(plan.gpu_experts):
                return plan
        if not any(plan.gpu_experts) and (plan := _with_a_gpu(request, routed, chunk, "cpu")).fits_in_memory:
            return plan
    return plan


def _as_served(layer: ExpertBytes, request: Request) -> ExpertBytes:
    if request.quantize and layer.format in SOURCE_FORMATS:
        bits = int(request.quantize.removeprefix("int")) + 16 / GROUP
        return dataclasses.replace(layer, format=request.quantize, held=int(layer.held * bits / 16))
    return layer


def _chunks(request: Request) -> list[int]:
    """Lists sizes of a prefill chunk, from one at which streaming pays well down to the least."""
    if request.chunk:
        return [request.chunk]
    config, chunks = request.model.architecture.config, [_LEAST_CHUNK]
    wanted = min(_STREAMED_ROUTES * config.experts // max(config.top_k, 1), request.context, _MOST_CHUNK)
    while chunks[0] < wanted:
        chunks.insert(0, 2 * chunks[0])
    return chunks


def _workload(request: Request, chunk: int) -> Workload:
    model, is_on_gpu = request.model.architecture, request.vram > 0
    cached = 1 if request.kv_cache else 2
    return Workload(
        model,
        request.context,
        chunk,
        request.requests or REQUESTS,
        request.ranks,
        cache_item_bytes=cached,
        uses_graphs=is_on_gpu,
        is_on_gpu=is_on_gpu,
        draft=model.predicting_layers() if request.drafts else None,
        draft_tokens=request.engine.draft_tokens * request.drafts,
    )


def _host_needs(request: Request, routed: list[ExpertBytes], allocated_later: int = 0) -> Needs:
    """Loading takes up to two layers more, and is over when the KV cache is allocated."""
    front_end, rank = request.engine.process_bytes
    loading = 2 * max(max(layer.stored, layer.held) for layer in routed)
    if request.dense and request.engine.keeps_dense_weights_in_ram:
        loading += 2 * (sum(request.model.weights.dense.values()) - sum(request.weights.dense.values()))
    return {
        ENGINE: front_end + request.ranks * (rank + GPU_HOST_BYTES * (request.vram > 0)),
        LOADING: max(loading - allocated_later, 0),
    }


def _on_the_cpu(request: Request, routed: list[ExpertBytes]) -> Plan:
    is_whole = not request.engine.splits_latent_prompts_on_cpu and request.model.architecture.config.kv_lora_rank > 0
    work = _workload(request, max(request.context * is_whole, _LEAST_CHUNK))
    engine = request.engine.planned_needs(work)
    needs = {
        EXPERTS: sum(layer.held for layer in routed),
        DENSE: request.ranks * request.model.weights.dense_on_a_rank(request.ranks),
        TOWERS: request.ranks * request.tower_bytes,
        TABLES: request.weights.tables,
        **{name: request.ranks * engine[name] for name in (*work.common_needs(), KV_CACHE, ACTIVATIONS)},
        **_host_needs(request, routed, request.ranks * (engine[KV_CACHE] + engine[ACTIVATIONS])),
    }
    plan = Plan(request, work, "cpu", False, routed, [0] * len(routed), Budget(request.ram, needs), Budget(0, {}))
    return _with_the_store(plan)


def _with_the_store(plan: Plan) -> Plan:
    """Experts get the RAM that is left, as with --moe-ram auto. They take it only once loading is over."""
    request, config = plan.request, plan.request.model.architecture.config
    if not request.store:
        return plan
    routes, width = plan.work.batch_tokens * config.top_k, request.model.architecture.expert_width
    others = {name: size for name, size in plan.ram.needs.items() if name not in (EXPERTS, LOADING)}
    others[SCRATCH] = request.ranks * store_budget.scratch_bytes(
        routes, width, config.expert_intermediate // request.ranks
    )
    stored = plan.routed[: len(request.model.weights.routed)]  # a draft's experts stay in RAM
    others[DRAFT] = others.get(DRAFT, 0) + (drafts := sum(layer.held for layer in plan.routed[len(stored) :]))
    others[RESERVE] = store_budget.reserve_bytes(request.ram)
    demands = [
        store_budget.Demand(layer.held // config.experts, config.top_k, config.experts - count, config.experts)
        for layer, count in zip(stored, plan.gpu_experts, strict=False)
    ]
    most = max(plan.ram.needs[EXPERTS] - drafts, 0)
    held = min(max(Budget(request.ram, others).left, store_budget.least_bytes(demands)), most)
    needs = {EXPERTS: held, **others, LOADING: max(plan.ram.needs[LOADING] - held - others[SCRATCH], 0)}
    disk = Budget(request.store.room, {EXPERTS: sum(layer.held for layer in stored)})
    return dataclasses.replace(plan, ram=Budget(request.ram, needs), disk=disk)


def _with_a_gpu(
    request: Request,
    routed: list[ExpertBytes],
    chunk: int,
    placement: Literal["cpu", "gpu", "hybrid"],
    adapts: bool = False,
) -> Plan:
    work, ranks, experts = _workload(request, chunk), request.ranks, request.model.architecture.config.experts
    sizes = [-(-layer.held // (experts * ranks)) for layer in routed]
    split = Split.NONE if placement == "gpu" else Split.ADAPTING if adapts else Split.FIXED
    gpu, shape = registry.backend_class(registry.ENGINES_GPU), work.model.expert_matrices["up_proj"]
    on_device, pinned = gpu.planned_bytes((max(shape[0] // ranks, 1), shape[1]), max(sizes), chunk, split)
    in_ram = min(sum(layer.held for layer in routed), request.ram if request.store else math.inf)
    tables_in_ram = request.weights.tables * request.engine.keeps_tables_in_ram(work.model.config)
    weights = {
        DENSE: request.weights.dense_on_a_rank(ranks),
        TOWERS: request.tower_bytes,
        TABLES: (request.weights.tables - tables_in_ram) // ranks,
        ROTARY: work.model.rotary_elements * request.engine.rotary_item_bytes,
    }
    others = {
        **weights,
        CONTEXT: CONTEXT_BYTES,
        BUFFERS: on_device,
        PAGE_TABLES: gpu.page_table_bytes((int(in_ram) * (placement != "gpu") + tables_in_ram) // ranks),
        **request.engine.planned_needs(work, request.vram - sum(weights.values())),
        MARGIN: MARGIN_BYTES,
    }
    counts = [0 if placement == "cpu" else experts] * len(routed)
    if placement == "hybrid":
        counts = spread(Budget(request.vram, others).left, sizes, counts)
    vram = Budget(request.vram, {EXPERTS: sum(map(int.__mul__, counts, sizes)), **others})
    on_host = (
        layer.held * (experts - count * (not adapts)) // experts for layer, count in zip(routed, counts, strict=True)
    )
    needs = {
        EXPERTS: sum(on_host),
        TABLES: tables_in_ram,
        BUFFERS: ranks * pinned,
        **_host_needs(request, routed),
    }
    return _with_the_store(Plan(request, work, placement, adapts, routed, counts, Budget(request.ram, needs), vram))
