"""Adds up the memory of a plan whose placement and sizes have been chosen."""

import dataclasses

from moe_plugin.backends import registry
from moe_plugin.backends.base import Split
from moe_plugin.core.quantizing import GROUP, SOURCE_FORMATS, TARGETS
from moe_plugin.engines.workload import (
    ACTIVATIONS,
    BUFFERS,
    DRAFT,
    GPU_HOST_BYTES,
    KV_CACHE,
    Workload,
    ram_needs,
)
from moe_plugin.model.sizes import (
    DENSE,
    EMBEDDING,
    ENCODERS,
    EXPERTS,
    TABLES,
    ExpertBytes,
    format_for_draft,
    quantized_bytes,
)
from moe_plugin.planning.gpus import Gpus, Placement
from moe_plugin.planning.plan import Plan
from moe_plugin.planning.request import Request
from moe_plugin.storage.store import budget as store_budget
from moe_plugin.util.budget import Budget, Needs

ENGINE = "engine's processes"
LOADING = "room to load"
SCRATCH = "scratch of long prompts"
RESERVE = "reserve"
STORE = "store on a tmpfs"


def served_experts(request: Request) -> list[ExpertBytes]:
    """Return each layer's format and size after any quantizing or recoding, and then those of a draft."""
    count = len(request.model.weights.routed)
    layers = [_as_served(layer, request.quantize, request.recodes) for layer in request.routed[:count]]
    last = request.shapes[count - 1]
    has_whole_groups = last.intermediate % GROUP == last.width % GROUP == 0
    like_the_model = format_for_draft(8 * layers[-1].packed_bytes / (last.count * last.weights))
    format = request.quantize or (like_the_model if has_whole_groups else None)
    return layers + [_as_served(layer, format, request.recodes) for layer in request.routed[count:]]


def _as_served(layer: ExpertBytes, format: str | None, recodes: bool) -> ExpertBytes:
    if format and layer.format in SOURCE_FORMATS:
        size = quantized_bytes(layer.packed_bytes, format)
        return dataclasses.replace(layer, format=TARGETS[format].name, packed_bytes=size)
    if recodes:
        return dataclasses.replace(layer, packed_bytes=layer.packed_bytes + layer.recoding)
    return layer


def _host_needs(request: Request, routed: list[ExpertBytes], allocated_later: int = 0) -> Needs:
    """Return the RAM for the engine's processes and for loading.

    Loading takes up to two layers more, and is over when the KV cache is allocated.
    """
    front_end, rank = request.engine.process_bytes
    loading = 2 * request.stages * max(max(layer.source_bytes, layer.packed_bytes) for layer in routed)
    if request.has_fp8_dense and request.engine.keeps_dense_weights_in_ram:
        loading += 2 * (sum(request.model.weights.dense.values()) - sum(request.weights.dense.values()))
    if request.gpus:
        rank += GPU_HOST_BYTES
    return {
        ENGINE: front_end + request.workers * rank,
        LOADING: max(loading - allocated_later, 0),
    }


def on_the_cpu(request: Request, routed: list[ExpertBytes], work: Workload) -> Plan:
    """Return the plan for an engine that runs the whole model on the CPU."""
    engine = ram_needs(lambda: request.engine.planned_needs(work), is_on_gpu=False)
    needs = {
        EXPERTS: sum(layer.packed_bytes for layer in routed),
        DENSE: request.ranks * request.weights.dense_on_a_rank(request.ranks),
        ENCODERS: request.ranks * request.encoder_bytes,
        TABLES: request.weights.tables,
        **{name: request.ranks * size for name, size in engine.items()},
        **_host_needs(request, routed, request.ranks * (engine[KV_CACHE] + engine[ACTIVATIONS])),
    }
    plan = Plan(request, work, "cpu", False, routed, [], Budget(request.ram, needs))
    return _with_the_store(plan)


def _with_the_store(plan: Plan) -> Plan:
    """Return the plan with its needs of RAM and disk as they are with a store, if the request has one.

    Experts get the RAM that is left, as with --moe-ram auto. They take it only once loading is over.
    """
    request = plan.request
    config = request.model.architecture.config
    if not request.store:
        return plan
    routes = plan.work.batch_tokens * config.top_k
    width = request.model.architecture.expert_width
    others = {name: size for name, size in plan.ram.needs.items() if name not in (EXPERTS, LOADING)}
    others[SCRATCH] = request.workers * store_budget.scratch_bytes(
        routes, width, config.expert_intermediate // request.ranks
    )
    stored = plan.routed[: len(request.model.weights.routed)]  # a draft's experts stay in RAM
    drafts = sum(layer.packed_bytes for layer in plan.routed[len(stored) :])
    others[DRAFT] = others.get(DRAFT, 0) + drafts
    others[RESERVE] = store_budget.reserve_bytes(request.ram)
    disk = Budget(request.store.room, {EXPERTS: sum(layer.packed_bytes for layer in stored)})
    if request.store.is_in_ram:
        others[STORE] = max(disk.needed - request.store.ram_in_use, 0)
    demands = [
        store_budget.Demand(layer.packed_bytes // shape.count, shape.top_k, shape.count - count, shape.count)
        for layer, shape, count in zip(stored, request.shapes, plan.gpu_experts, strict=False)
    ]
    most = max(plan.ram.needs[EXPERTS] - drafts, 0)
    held = min(max(Budget(request.ram, others).left, store_budget.least_bytes(demands)), most)
    needs = {EXPERTS: held, **others, LOADING: max(plan.ram.needs[LOADING] - held - others[SCRATCH], 0)}
    return dataclasses.replace(plan, ram=Budget(request.ram, needs), disk=disk)


def with_a_gpu(
    request: Request, routed: list[ExpertBytes], work: Workload, placement: Placement, adapts: bool = False
) -> Plan:
    """Return the plan for one placement, whether or not it fits."""
    gpu = registry.engine_gpu_class()
    if placement == "gpu":
        split = Split.NONE
    elif adapts:
        split = Split.ADAPTING
    else:
        split = Split.FIXED
    largest = max(map(request.expert_bytes_on_a_rank, routed, request.shapes))
    rows, columns = work.model.experts_of(len(work.model.layers)).matrices["up"]  # the largest of any layer
    on_device, pinned = gpu.planned_bytes((max(rows // request.ranks, 1), columns), largest, work.batch_tokens, split)
    cards = Gpus(request, routed, work, placement, on_device).cards()
    absent = sum(card.absent_bytes for card in cards)
    needs = {
        EXPERTS: sum(layer.packed_bytes for layer in routed) if adapts else absent,
        EMBEDDING: request.embedding_in_ram,
        TABLES: request.tables_in_ram,
        BUFFERS: request.workers * pinned,
        **_host_needs(request, routed),
    }
    return _with_the_store(Plan(request, work, placement, adapts, routed, cards, Budget(request.ram, needs)))
