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

ENGINE = "engine's processes"
LOADING = "room to load"
SCRATCH = "scratch of long prompts"
RESERVE = "reserve"
STORE = "store on a tmpfs"
REQUESTS = 16  # at once. An engine's own default is meant for experts on GPUs, and costs VRAM.
_FEWER_REQUESTS = (8, 4, 2, 1)

_LEAST_CHUNK = 2048
_MOST_CHUNK = 16384
_STREAMED_ROUTES = 256  # to the average expert. Copying one over PCIe takes as long as a few dozen on a server's CPU.


@dataclass(frozen=True)
class Plan:
    """One way to serve a request: a placement, the engine's sizes, and what it needs of each kind of memory."""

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
        """The cards of each stage of the pipeline."""
        return [
            self.cards[first : first + self.request.ranks] for first in range(0, len(self.cards), self.request.ranks)
        ]

    @property
    def vram(self) -> Budget:
        """The budget of the GPU that lacks the most, or else of the smallest."""
        budgets = (card.vram for card in self.cards)
        return max(budgets, key=lambda budget: (budget.short, -budget.available), default=Budget(0, {}))

    @property
    def gpu_experts(self) -> list[int]:
        """How many experts of each layer are on a GPU, for the rank that holds the fewest."""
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
        request = self.request
        model = request.model
        store = request.store
        flags = {
            "--host": "127.0.0.1",
            "--moe-placement": self.placement,
            "--moe-adapt": "off" if self.placement == "hybrid" and not self.adapts else None,
            "--moe-quantize": request.quantize,
            "--moe-gguf": model.gguf,
            "--moe-recode": "on" if request.recodes else None,
            "--moe-store": store.folder if store else None,
            "--moe-ram": f"{-(-self.ram.needs[EXPERTS] >> 20)}MiB" if store and store.names_ram else None,
            "--tensor-parallel-size": request.ranks if request.ranks > 1 else None,
            "--pipeline-parallel-size": request.stages if request.stages > 1 else None,
            **request.engine.flags(self.work, self.smallest_vram, has_fp8_dense=bool(request.dense)),
        }
        words = [str(word) for flag, value in flags.items() if value is not None for word in (flag, value)]
        if model.architecture.config.auto_map:
            words.append("--trust-remote-code")
        variables = list(self._variables())
        prefix = ["env", *variables] if variables else []
        return [*prefix, *request.engine.command, model.name, *words]

    @property
    def smallest_vram(self) -> Budget:
        """The budget of the smallest GPU. A share of memory that is given to an engine is a share of this."""
        return min((card.vram for card in self.cards), key=lambda budget: budget.available, default=self.vram)

    def _variables(self) -> Iterator[str]:
        """Yield the environment variables that the command needs, as NAME=VALUE."""
        request = self.request
        engine = request.engine
        if request.has_unequal_gpus:
            yield "CUDA_DEVICE_ORDER=PCI_BUS_ID"  # which is nvidia-smi's. CUDA's own puts the fastest first.
            if request.ranks > 1 and engine.balance_variable:
                yield f"{engine.balance_variable}=0"
        if request.stages > 1:
            yield f"{engine.partition_variable}={','.join(str(len(stage[0].layers)) for stage in self.stages)}"


def make_plan(request: Request, checks_request: bool = True) -> Plan:
    """Return the fastest plan that fits, or else the one that needs the least."""
    if not request.model.weights.routed:
        raise ValueError("it has no routed experts")
    if checks_request:
        refusals.check(request)
    routed = [_as_served(layer, request) for layer in request.routed]
    if not request.gpus:
        return _on_the_cpu(request, routed)
    plan = _fastest_with_a_gpu(request, routed)
    if plan.vram.short and plan.work.state_bytes and not request.requests:  # each request has Mamba states of its own
        for count in _FEWER_REQUESTS:
            smaller = _fastest_with_a_gpu(dataclasses.replace(request, requests=count), routed)
            if not smaller.vram.short:
                return smaller
    return plan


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


def _fastest_with_a_gpu(request: Request, routed: list[ExpertBytes]) -> Plan:
    """Try the plans from the fastest to the smallest, and return the first that fits, or else the last."""
    for chunk in _chunks(request):
        plan = _with_a_gpu(request, routed, chunk, "gpu")
        if plan.fits_in_memory:
            return plan
    for chunk in _chunks(request):
        for adapts in (True, False):
            plan = _with_a_gpu(request, routed, chunk, "hybrid", adapts)
            if plan.fits_in_memory and plan.gpu_expert_bytes:
                return plan
        if not plan.gpu_expert_bytes:
            plan = _with_a_gpu(request, routed, chunk, "cpu")
            if plan.fits_in_memory:
                return plan
    return plan


def _as_served(layer: ExpertBytes, request: Request) -> ExpertBytes:
    """Return a layer's format and size after any quantizing or recoding."""
    if request.quantize and layer.format in SOURCE_FORMATS:
        bits = int(request.quantize.removeprefix("int")) + 16 / GROUP
        return dataclasses.replace(layer, format=request.quantize, packed_bytes=int(layer.packed_bytes * bits / 16))
    if request.recodes:
        return dataclasses.replace(layer, packed_bytes=layer.packed_bytes + layer.recoding)
    return layer


def _chunks(request: Request) -> list[int]:
    """Return the sizes of a prefill chunk to try, from one at which streaming pays well down to the least."""
    if request.chunk:
        return [request.chunk]
    config = request.model.architecture.config
    chunks = [_LEAST_CHUNK]
    wanted = min(_STREAMED_ROUTES * config.experts // max(config.top_k, 1), request.context, _MOST_CHUNK)
    while chunks[0] < wanted:
        chunks.insert(0, 2 * chunks[0])
    return chunks


def _workload(request: Request, chunk: int) -> Workload:
    model = request.model.architecture
    is_on_gpu = bool(request.gpus)
    return Workload(
        model,
        request.context,
        chunk,
        request.requests or REQUESTS,
        request.ranks,
        cache_item_bytes=1 if request.kv_cache else 2,
        uses_graphs=is_on_gpu,
        is_on_gpu=is_on_gpu,
        draft=model.predicting_layers() if request.drafts else None,
        draft_tokens=request.engine.draft_tokens if request.drafts else 0,
    )


def _host_needs(request: Request, routed: list[ExpertBytes], allocated_later: int = 0) -> Needs:
    """Return the RAM for the engine's processes and for loading.

    Loading takes up to two layers more, and is over when the KV cache is allocated.
    """
    front_end, rank = request.engine.process_bytes
    loading = 2 * request.stages * max(max(layer.source_bytes, layer.packed_bytes) for layer in routed)
    if request.dense and request.engine.keeps_dense_weights_in_ram:
        loading += 2 * (sum(request.model.weights.dense.values()) - sum(request.weights.dense.values()))
    if request.gpus:
        rank += GPU_HOST_BYTES
    return {
        ENGINE: front_end + request.workers * rank,
        LOADING: max(loading - allocated_later, 0),
    }


def _on_the_cpu(request: Request, routed: list[ExpertBytes]) -> Plan:
    """Return the plan for an engine that runs the whole model on the CPU."""
    has_latent_attention = request.model.architecture.config.kv_lora_rank > 0
    takes_whole_prompts = has_latent_attention and not request.engine.splits_latent_prompts_on_cpu
    work = _workload(request, max(request.context, _LEAST_CHUNK) if takes_whole_prompts else _LEAST_CHUNK)
    engine = request.engine.planned_needs(work)
    needs = {
        EXPERTS: sum(layer.packed_bytes for layer in routed),
        DENSE: request.ranks * request.model.weights.dense_on_a_rank(request.ranks),
        TOWERS: request.ranks * request.tower_bytes,
        TABLES: request.weights.tables,
        **{name: request.ranks * engine[name] for name in (*work.common_needs(), KV_CACHE, ACTIVATIONS)},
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


def _with_a_gpu(
    request: Request, routed: list[ExpertBytes], chunk: int, placement: Placement, adapts: bool = False
) -> Plan:
    """Return the plan for one placement and one size of prefill chunk, whether or not it fits."""
    work = _workload(request, chunk)
    gpu = registry.engine_gpu_class()
    if placement == "gpu":
        split = Split.NONE
    elif adapts:
        split = Split.ADAPTING
    else:
        split = Split.FIXED
    largest = max(map(request.expert_bytes_on_a_rank, routed, request.shapes))
    rows, columns = work.model.experts_of(len(work.model.layers)).matrices["up"]  # the largest of any layer
    on_device, pinned = gpu.planned_bytes((max(rows // request.ranks, 1), columns), largest, chunk, split)
    cards = Gpus(request, routed, work, placement, on_device).cards()
    absent = sum(card.absent_bytes for card in cards)
    needs = {
        EXPERTS: sum(layer.packed_bytes for layer in routed) if adapts else absent,
        TABLES: request.tables_in_ram,
        BUFFERS: request.workers * pinned,
        **_host_needs(request, routed),
    }
    return _with_the_store(Plan(request, work, placement, adapts, routed, cards, Budget(request.ram, needs)))
