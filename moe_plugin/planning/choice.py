"""Chooses a plan's placement and sizes. Whatever a size takes of a GPU is lost to the experts, so each is weighed."""

import dataclasses

from moe_plugin.engines.workload import KV_CACHE, STATES, Workload
from moe_plugin.model.sizes import ExpertBytes
from moe_plugin.planning import refusals, speed, sums
from moe_plugin.planning.plan import PREFIX_CACHE, Plan
from moe_plugin.planning.request import Request
from moe_plugin.util.budget import Budget
from moe_plugin.util.rounding import ceil_div

_REQUESTS = (16, 8, 4, 2, 1)  # at once. An engine's own default is meant for experts on GPUs, and costs VRAM.
_SHARE_FOR_STATES = 1 / 32  # of a GPU, for the states of requests that the user has not asked for
_CHUNKS = (2048, 4096, 8192, 16384)
_DRAFT_TOKENS = (1, 2, 3, 4)
# The size of the prefix cache in RAM, divided by the size of the GPUs' cache.
_LEAST_PREFIX_CACHE_RATIO = 2
_MOST_PREFIX_CACHE_RATIO = 4


def make_plan(request: Request, checks_request: bool = True) -> Plan:
    """Return the fastest plan that fits, or else the one that needs the least."""
    if not request.model.weights.routed:
        raise ValueError("it has no routed experts")
    if checks_request:
        refusals.check(request)
    routed = sums.served_experts(request)
    if request.gpus:
        plans = _with_every_expert_on_a_gpu(request, routed) or _with_experts_in_ram(request, routed)
    else:
        plans = _on_the_cpu(request, routed)
    fitting = [plan for plan in plans if plan.fits_in_memory]
    return _with_prefix_cache_in_ram(min(fitting, key=_drawbacks)) if fitting else plans[0]


def can_fit(request: Request) -> bool:
    """Return whether any plan fits. Only the smallest sizes are tried."""
    return make_plan(dataclasses.replace(request, chunk=_chunks(request)[0], draft_tokens=1)).fits


def plan_for_any_parallelism(request: Request) -> Plan:
    """Return the best plan over every division of the GPUs into ranks and stages.

    A pipeline's stages take turns, so it must fit better to win.
    """
    count = len(request.gpus)
    plans = []
    problems = []
    for stages in range(1, count + 1):
        if count % stages:
            continue
        try:
            plans.append(make_plan(dataclasses.replace(request, ranks=count // stages, stages=stages)))
        except ValueError as error:
            problems.append(str(error))
    if not plans:
        raise ValueError(" ".join(dict.fromkeys(problems)))

    def drawbacks(plan: Plan) -> tuple[object, ...]:
        if not plan.fits:
            return True, plan.vram.short, plan.ram.short
        return False, ("gpu", "hybrid", "cpu").index(plan.placement), not plan.adapts

    return min(plans, key=drawbacks)


def _drawbacks(plan: Plan) -> tuple[bool, float]:
    """Return a sort key for plans that fit, best first. A hybrid plan that cannot adapt comes after all others."""
    return plan.placement == "hybrid" and not plan.adapts, round(speed.turn_seconds(plan), 6)


def _on_the_cpu(request: Request, routed: list[ExpertBytes]) -> list[Plan]:
    """Return the plans for an engine with no GPU: one for each number of draft tokens."""
    has_latent_attention = request.model.architecture.config.kv_lora_rank > 0
    takes_whole_prompts = has_latent_attention and not request.engine.splits_latent_prompts_on_cpu
    chunk = max(request.context, _CHUNKS[0]) if takes_whole_prompts else _CHUNKS[0]
    works = _workloads(request, [chunk], request.requests or _REQUESTS[0])
    return [sums.on_the_cpu(request, routed, work) for work in works]


def _with_every_expert_on_a_gpu(request: Request, routed: list[ExpertBytes]) -> list[Plan]:
    """Return the plans that fit with every expert on a GPU, for the most requests at which any does.

    Only the shortest chunk is tried, since no expert is streamed.
    """
    if sum(layer.packed_bytes for layer in routed) > sum(request.gpus):
        return []
    for requests in _request_counts(request):
        works = _workloads(request, _chunks(request)[:1], requests)
        plans = (sums.with_a_gpu(request, routed, work, "gpu") for work in works)
        fitting = [plan for plan in plans if plan.fits_in_memory]
        if fitting:
            return fitting
    return []


def _with_experts_in_ram(request: Request, routed: list[ExpertBytes]) -> list[Plan]:
    """Return a plan with some or all experts on the CPU, for each choice of sizes. The smallest comes first."""
    plans = []
    for work in _workloads(request, _chunks(request), _usual_requests(request)):
        plan = sums.with_a_gpu(request, routed, work, "hybrid", adapts=True)
        if not plan.gpu_expert_bytes:
            plan = sums.with_a_gpu(request, routed, work, "cpu")
        elif not plan.fits_in_memory:
            plan = sums.with_a_gpu(request, routed, work, "hybrid")
        plans.append(plan)
    return plans


def _request_counts(request: Request) -> tuple[int, ...]:
    return (request.requests,) if request.requests else _REQUESTS


def _usual_requests(request: Request) -> int:
    """Return the most requests whose states of Mamba or linear attention take only a small share of a GPU.

    It does not depend on the context or a draft, so that asking for less never brings more states.
    """

    def pool_bytes(requests: int) -> int:
        work = Workload(request.model.architecture, 1, 1, requests, request.ranks)
        needs = request.engine.planned_needs(work)
        return (needs[KV_CACHE] + needs.get(STATES, 0)) // request.stages

    most = pool_bytes(1) + _SHARE_FOR_STATES * min(request.gpus)
    return request.requests or next(count for count in _REQUESTS if pool_bytes(count) <= most)


def _chunks(request: Request) -> list[int]:
    """Return the sizes of a prefill chunk to try, up to the first that holds the whole context."""
    if request.chunk:
        return [request.chunk]
    return [chunk for chunk in _CHUNKS if chunk == _CHUNKS[0] or chunk // 2 < request.context]


def _workloads(request: Request, chunks: list[int], requests: int) -> list[Workload]:
    """Return a workload for each of these chunks, and each number of draft tokens."""
    model = request.model.architecture
    is_on_gpu = bool(request.gpus)
    draft_tokens = (request.draft_tokens,) if request.draft_tokens else _DRAFT_TOKENS
    return [
        Workload(
            model,
            request.context,
            chunk,
            requests,
            request.ranks,
            cache_item_bytes=1 if request.kv_cache else 2,
            uses_graphs=is_on_gpu,
            is_on_gpu=is_on_gpu,
            draft=model.mtp_model() if request.drafts else None,
            draft_tokens=tokens,
            takes_images=request.takes_images,
        )
        for chunk in chunks
        for tokens in (draft_tokens if request.drafts else (0,))
    ]


def _with_prefix_cache_in_ram(plan: Plan) -> Plan:
    """Return the plan with up to half of the RAM that is left as a second level of the engine's prefix cache."""
    request = plan.request
    engine = request.engine
    if not plan.cards or request.stages > 1 or not engine.may_keep_prefix_cache_in_ram(request.model.architecture):
        return plan
    on_gpus = sum(card.vram.needs[KV_CACHE] + card.vram.needs.get(STATES, 0) + card.vram.left for card in plan.cards)
    room = (plan.ram.left - engine.ram_beside_prefix_cache) // 2
    if engine.keeps_prefix_cache_in_shared_memory and request.shared_memory is not None:
        room = min(room, request.shared_memory // 2)
    size = min(ceil_div(_MOST_PREFIX_CACHE_RATIO * on_gpus, 2**30), room // 2**30) * 2**30
    if size < _LEAST_PREFIX_CACHE_RATIO * on_gpus:
        return plan
    return dataclasses.replace(plan, ram=Budget(request.ram, {**plan.ram.needs, PREFIX_CACHE: size}))
