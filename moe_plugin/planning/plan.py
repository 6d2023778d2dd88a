"""Decides what goes where on a machine."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

from moe_plugin.backends import registry
from moe_plugin.backends.base import Split
from moe_plugin.core.quantizing import GROUP, SOURCE_FORMATS
from moe_plugin.engines.workload import (
    ACTIVATIONS,
    BUFFERS,
    DRAFT,
    GPU_HOST_BYTES,
    KV_CACHE,
    Workload,
)
from moe_plugin.model.sizes import DENSE, EXPERTS, TABLES, TOWERS, ExpertBytes
from moe_plugin.planning import refusals
from moe_plugin.planning.gpus import Card, Gpus, Placement
from moe_plugin.planning.request import Request
from moe_plugin.storage.store import budget as store_budget
from moe_plugin.util.budget import Budget, Needs

ENGINE, LOADING = "engine's processes", "room to load"
SCRATCH, RESERVE = "scratch of long prompts", "reserve"
STORE = "store on a tmpfs"
REQUESTS = 16  # at once. An engine's own default is meant for experts on GPUs, and costs VRAM.
_FEWER_REQUESTS = (8, 4, 2, 1)

_LEAST_CHUNK, _MOST_CHUNK = 2048, 16384
_STREAMED_ROUTES = 256  # to the average expert. Copying one over PCIe takes as long as a few dozen on a server's CPU.


@dataclass(frozen=True)
class Plan:
    request: Request
    work: Workload
    placement: Placement
    adapts: bool
    routed: list[ExpertBytes]  # as they are served
    cards: list[Card]  # in the order of the request's GPUs
    ram: Budget
    disk: Budget = field(default_factory=lambda: Budget(0, {}))

    @property
    def stages(self) -> list[list[Card]]:
        return [
            self.cards[first : first + self.request.ranks] for first in range(0, len(self.cards), self.request.ranks)
        ]

    @property
    def vram(self) -> Budget:
        """Of the GPU that lacks the most, or else of the smallest."""
        budgets = (card.vram for card in self.cards)
        return max(budgets, key=lambda each: (each.short, -each.available), default=Budget(0, {}))

    @property
    def gpu_experts(self) -> list[int]:
        """By layer, on the rank that holds the fewest."""
        by_stage = (zip(*(card.gpu_experts for card in stage), strict=True) for stage in self.stages)
        return [min(counts) for layers in by_stage for counts in layers] or [0] * len(self.routed)

    @property
    def gpu_expert_bytes(self) -> int:
        return sum(card.vram.needs[EXPERTS] for card in self.cards)

    @property
    def fits(self) -> bool:
        return self.fits_in_memory and not self.disk.short

    @property
    def fits_in_memory(self) -> bool:
        return not (self.ram.short or self.vram.short)

    @property
    def bytes_only_on_disk(self) -> int:
        return max(self.disk.needed - self.ram.needs[EXPERTS] - self.gpu_expert_bytes, 0)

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
            "--moe-recode": "on" if request.recodes else None,
            "--moe-store": store and store.folder,
            "--moe-ram": f"{-(-self.ram.needs[EXPERTS] >> 20)}MiB" if store and store.names_ram else None,
            "--tensor-parallel-size": request.ranks if request.ranks > 1 else None,
            "--pipeline-parallel-size": request.stages if request.stages > 1 else None,
            **request.engine.flags(self.work, self.smallest_vram, has_fp8_dense=bool(request.dense)),
        }
        words = [str(word) for flag, value in flags.items() if value is not None for word in (flag, value)]
        has_own_code = bool(model.architecture.config.auto_map)
        prefix = ["env", *variables] if (variables := list(self._variables())) else []
        return [*prefix, *request.engine.command, model.name, *words, *["--trust-remote-code"] * has_own_code]

    @property
    def smallest_vram(self) -> Budget:
        """A share of memory that is given to an engine is one of this."""
        return min((card.vram for card in self.cards), key=lambda each: each.available, default=self.vram)

    def _variables(self) -> Iterator[str]:
        request, engine = self.request, self.request.engine
        if request.has_unequal_gpus:
            yield "CUDA_DEVICE_ORDER=PCI_BUS_ID"  # which is nvidia-smi's. CUDA's own puts the fastest first.
            if request.ranks > 1 and engine.balance_variable:
                yield f"{engine.balance_variable}=0"
        if request.stages > 1:
            yield f"{engine.partition_variable}={','.join(str(len(stage[0].layers)) for stage in self.stages)}"


def make_plan(request: Request, checks_request: bool = True) -> Plan:
    """The fastest arrangement that fits, or else the one that needs the least."""
    if not request.model.weights.routed:
        raise ValueError("it has no routed experts")
    if checks_request:
        refusals.check(request)
    routed = [_as_served(layer, request) for layer in request.routed]
    if not request.gpus:
        return _on_the_cpu(request, routed)
    plan = _fastest_with_a_gpu(request, routed)
    if plan.vram.short and plan.work.state_bytes and not request.requests:  # each request has Mamba states of its own
        fewer = (_fastest_with_a_gpu(dataclasses.replace(request, requests=count), routed) for count in _FEWER_REQUESTS)
        return next((each for each in fewer if not each.vram.short), plan)
    return plan


def plan_for_any_parallelism(request: Request) -> Plan:
    """Divides the GPUs into ranks and stages. A pipeline's stages take turns, so it must fit better to win."""
    count, plans, problems = len(request.gpus), [], []
    for stages in (each for each in range(1, count + 1) if count % each == 0):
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


def _fastest_with_a_gpu(request: Request, routed: list[ExpertBytes]) -> Plan:
    for chunk in _chunks(request):
        if (plan := _with_a_gpu(request, routed, chunk, "gpu")).fits_in_memory:
            return plan
    for chunk in _chunks(request):
        for adapts in (True, False):
            plan = _with_a_gpu(request, routed, chunk, "hybrid", adapts)
            if plan.fits_in_memory and plan.gpu_expert_bytes:
                return plan
        if not plan.gpu_expert_bytes and (plan := _with_a_gpu(request, routed, chunk, "cpu")).fits_in_memory:
            return plan
    return plan


def _as_served(layer: ExpertBytes, request: Request) -> ExpertBytes:
    if request.quantize and layer.format in SOURCE_FORMATS:
        bits = int(request.quantize.removeprefix("int")) + 16 / GROUP
        return dataclasses.replace(layer, format=request.quantize, held=int(layer.held * bits / 16))
    return dataclasses.replace(layer, held=layer.held + request.recodes * layer.recoding)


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
    model, is_on_gpu = request.model.architecture, bool(request.gpus)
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
    loading = 2 * request.stages * max(max(layer.stored, layer.held) for layer in routed)
    if request.dense and request.engine.keeps_dense_weights_in_ram:
        loading += 2 * (sum(request.model.weights.dense.values()) - sum(request.weights.dense.values()))
    return {
        ENGINE: front_end + request.workers * (rank + GPU_HOST_BYTES * bool(request.gpus)),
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
    plan = Plan(request, work, "cpu", False, routed, [], Budget(request.ram, needs))
    return _with_the_store(plan)


def _with_the_store(plan: Plan) -> Plan:
    """Experts get the RAM that is left, as with --moe-ram auto. They take it only once loading is over."""
    request, config = plan.request, plan.request.model.architecture.config
    if not request.store:
        return plan
    routes, width = plan.work.batch_tokens * config.top_k, request.model.architecture.expert_width
    others = {name: size for name, size in plan.ram.needs.items() if name not in (EXPERTS, LOADING)}
    others[SCRATCH] = request.workers * store_budget.scratch_bytes(
        routes, width, config.expert_intermediate // request.ranks
    )
    stored = plan.routed[: len(request.model.weights.routed)]  # a draft's experts stay in RAM
    others[DRAFT] = others.get(DRAFT, 0) + (drafts := sum(layer.held for layer in plan.routed[len(stored) :]))
    others[RESERVE] = store_budget.reserve_bytes(request.ram)
    disk = Budget(request.store.room, {EXPERTS: sum(layer.held for layer in stored)})
    if request.store.is_in_ram:
        others[STORE] = max(disk.needed - request.store.ram_in_use, 0)
    demands = [
        store_budget.Demand(layer.held // shape.count, shape.top_k, shape.count - count, shape.count)
        for layer, shape, count in zip(stored, request.shapes, plan.gpu_experts, strict=False)
    ]
    most = max(plan.ram.needs[EXPERTS] - drafts, 0)
    held = min(max(Budget(request.ram, others).left, store_budget.least_bytes(demands)), most)
    needs = {EXPERTS: held, **others, LOADING: max(plan.ram.needs[LOADING] - held - others[SCRATCH], 0)}
    return dataclasses.replace(plan, ram=Budget(request.ram, needs), disk=disk)


def _with_a_gpu(
    request: Request, routed: list[ExpertBytes], chunk: int, placement: Placement, adapts: bool = False
) -> Plan:
    work, gpu = _workload(request, chunk), registry.backend_class(registry.ENGINES_GPU)
    split = Split.NONE if placement == "gpu" else Split.ADAPTING if adapts else Split.FIXED
    largest = max(map(request.expert_bytes_on_a_rank, routed, request.shapes))
    rows, columns = work.model.expert_matrices["up_proj"]
    on_device, pinned = gpu.planned_bytes((max(rows // request.ranks, 1), columns), largest, chunk, split)
    cards = Gpus(request, routed, work, placement, on_device).cards()
    absent = sum(card.absent_bytes for card in cards)
    needs = {
        EXPERTS: sum(layer.held for layer in routed) if adapts else absent,
        TABLES: request.tables_in_ram,
        BUFFERS: request.workers * pinned,
        **_host_needs(request, routed),
    }
    return _with_the_store(Plan(request, work, placement, adapts, routed, cards, Budget(request.ram, needs)))
