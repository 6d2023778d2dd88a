"""Decides what goes where on a machine."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from moe_plugin.checks import listed
from moe_plugin.cpu.quantize import GROUP, SOURCE_FORMATS
from moe_plugin.device.interface import Split
from moe_plugin.planning import buffers, engine_needs
from moe_plugin.planning.budget import Budget, Needs, spread
from moe_plugin.planning.engine_needs import ACTIVATIONS, BUFFERS, KV_CACHE, MARGIN, MARGIN_BYTES, Workload
from moe_plugin.planning.model import Model
from moe_plugin.planning.weights import Bank

EXPERTS, DENSE, ENGINE, LOADING = "experts", "dense weights", "engine's processes", "room to load"
CUDA_CONTEXT, CUDA_CONTEXT_BYTES = "CUDA context", 512 << 20
REQUESTS = 16  # at once. An engine's own default is meant for experts on GPUs, and costs VRAM.

# The front end and each rank, less the model, as measured on a CPU. What CUDA adds to a rank is an allowance.
_PROCESS_BYTES = {"vllm": (1440 << 20, 800 << 20), "sglang": (960 << 20, 560 << 20)}
_CUDA_HOST_BYTES = 1 << 30
_LEAST_CHUNK, _MOST_CHUNK = 2048, 16384
_STREAMED_ROUTES = 256  # to the average expert. Copying one over PCIe takes as long as a few dozen on a server's CPU.


@dataclass(frozen=True)
class Request:
    model: Model
    engine: str
    ram: int
    vram: int  # of each rank's GPU; zero for the CPU alone
    context: int
    ranks: int = 1
    quantize: str | None = None


@dataclass(frozen=True)
class Plan:
    request: Request
    work: Workload
    placement: Literal["cpu", "gpu", "hybrid"]
    adapts: bool
    banks: list[Bank]  # as they are served
    gpu_experts: list[int]  # by layer
    ram: Budget
    vram: Budget  # of each GPU

    @property
    def fits(self) -> bool:
        return not (self.ram.short or self.vram.short)


def make_plan(request: Request) -> Plan:
    """The fastest arrangement that fits, or else the one that needs the least."""
    _check(request)
    banks = [_as_served(bank, request) for bank in request.model.weights.banks]
    if not request.vram:
        return _on_the_cpu(request, banks)
    for chunk in _chunks(request):
        if (plan := _with_a_gpu(request, banks, chunk, "gpu")).fits:
            return plan
    for chunk in _chunks(request):
        for adapts in (True, False):
            plan = _with_a_gpu(request, banks, chunk, "hybrid", adapts)
            if plan.fits and any(plan.gpu_experts):
                return plan
        if not any(plan.gpu_experts) and (plan := _with_a_gpu(request, banks, chunk, "cpu")).fits:
            return plan
    return plan


def _check(request: Request) -> None:
    model, ranks = request.model, request.ranks
    config, banks = model.architecture.config, model.weights.banks
    if request.context > config.longest_context > 0:
        raise ValueError(f"--context is {request.context}, but the model takes {config.longest_context}. Lower it.")
    if request.quantize and not any(bank.format in SOURCE_FORMATS for bank in banks):
        raise ValueError(f"--quantize takes 16-bit experts, and these are {banks[0].format}. Drop it.")
    unit = max(GROUP if request.quantize else 1, *(bank.unit for bank in banks))
    heads, intermediate = config.num_attention_heads, config.expert_intermediate
    if request.quantize and (intermediate % GROUP or model.architecture.expert_width % GROUP):
        raise ValueError(f"--quantize needs experts whose sizes are multiples of {GROUP}. Drop it.")

    def divides(size: int) -> bool:
        cached = config.num_key_value_heads or heads
        return heads % size == 0 == intermediate % (size * unit) and 0 in (cached % size, size % cached)

    if ranks > 1 and not divides(ranks):
        sizes = [str(size) for size in range(1, 17) if size == 1 or divides(size)]
        raise ValueError(
            f"--tp {ranks} does not divide the model's {heads} attention heads and its experts' {intermediate} rows"
            f"{f', in blocks of {unit}' if unit > 1 else ''}. Use {listed(sizes)}."
        )


def _as_served(bank: Bank, request: Request) -> Bank:
    if request.quantize and bank.format in SOURCE_FORMATS:
        bits = int(request.quantize.removeprefix("int")) + 16 / GROUP
        return dataclasses.replace(bank, format=request.quantize, held=int(bank.held * bits / 16))
    return bank


def _chunks(request: Request) -> list[int]:
    """Sizes of a prefill chunk, from one at which streaming pays well down to the least."""
    config, chunks = request.model.architecture.config, [_LEAST_CHUNK]
    wanted = min(_STREAMED_ROUTES * config.experts // max(config.top_k, 1), request.context, _MOST_CHUNK)
    while chunks[0] < wanted:
        chunks.insert(0, 2 * chunks[0])
    return chunks


def _workload(request: Request, chunk: int) -> Workload:
    model, is_on_gpu = request.model.architecture, request.vram > 0
    return Workload(model, request.context, chunk, REQUESTS, request.ranks, uses_graphs=is_on_gpu)


def _engine_needs(request: Request, work: Workload) -> Needs:
    if request.engine == "vllm":
        return engine_needs.vllm_needs(work, engine_needs.vllm_cache_bytes(work))
    return engine_needs.sglang_needs(work, engine_needs.sglang_cache_bytes(work))


def _host_needs(request: Request, banks: list[Bank], allocated_later: int = 0) -> Needs:
    """Loading takes up to two layers more, and is over when the KV cache is allocated."""
    front_end, rank = _PROCESS_BYTES[request.engine]
    loading = 2 * max(max(bank.stored, bank.held) for bank in banks)
    return {
        ENGINE: front_end + request.ranks * (rank + _CUDA_HOST_BYTES * (request.vram > 0)),
        LOADING: max(loading - allocated_later, 0),
    }


def _on_the_cpu(request: Request, banks: list[Bank]) -> Plan:
    # On most CPUs, vLLM cannot divide a prompt for latent attention.
    is_whole = request.engine == "vllm" and request.model.architecture.config.kv_lora_rank > 0
    work = _workload(request, max(request.context * is_whole, _LEAST_CHUNK))
    engine = _engine_needs(request, work)
    needs = {
        EXPERTS: sum(bank.held for bank in banks),
        DENSE: request.ranks * request.model.weights.dense_on_a_rank(request.ranks),
        **{name: request.ranks * engine[name] for name in (*work.common_needs(), KV_CACHE, ACTIVATIONS)},
        **_host_needs(request, banks, request.ranks * (engine[KV_CACHE] + engine[ACTIVATIONS])),
    }
    return Plan(request, work, "cpu", False, banks, [0] * len(banks), Budget(request.ram, needs), Budget(0, {}))


def _with_a_gpu(
    request: Request, banks: list[Bank], chunk: int, placement: Literal["cpu", "gpu", "hybrid"], adapts: bool = False
) -> Plan:
    work, ranks, experts = _workload(request, chunk), request.ranks, request.model.architecture.config.experts
    sizes = [-(-bank.held // (experts * ranks)) for bank in banks]
    split = Split.NONE if placement == "gpu" else Split.ADAPTING if adapts else Split.FIXED
    others = {
        DENSE: request.model.weights.dense_on_a_rank(ranks),
        CUDA_CONTEXT: CUDA_CONTEXT_BYTES,
        BUFFERS: buffers.device_bytes(work, split, max(sizes)),
        **_engine_needs(request, work),
        MARGIN: MARGIN_BYTES,
    }
    counts = [0 if placement == "cpu" else experts] * len(banks)
    if placement == "hybrid":
        counts = spread(Budget(request.vram, others).left, sizes, counts)
    vram = Budget(request.vram, {EXPERTS: sum(map(int.__mul__, counts, sizes)), **others})
    on_host = (
        bank.held * (experts - count * (not adapts)) // experts for bank, count in zip(banks, counts, strict=True)
    )
    needs = {
        EXPERTS: sum(on_host),
        BUFFERS: 0 if placement == "gpu" else ranks * buffers.pinned_bytes(work),
        **_host_needs(request, banks),
    }
    return Plan(request, work, placement, adapts, banks, counts, Budget(request.ram, needs), vram)
