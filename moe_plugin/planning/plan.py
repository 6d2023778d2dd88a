"""Decides what goes where on a machine."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Literal

from moe_plugin.checks import listed
from moe_plugin.cpu.quantize import GROUP, SOURCE_FORMATS
from moe_plugin.cuda import pinning
from moe_plugin.device.interface import Split
from moe_plugin.planning import buffers, engine_needs
from moe_plugin.planning.budget import Budget, Needs, spread
from moe_plugin.planning.engine_limits import refused_on_cuda
from moe_plugin.planning.engine_needs import ACTIVATIONS, BUFFERS, KV_CACHE, MARGIN, MARGIN_BYTES, PAGE_TABLES, Workload
from moe_plugin.planning.model import Model
from moe_plugin.planning.weights import Bank, Weights

EXPERTS, DENSE, ENGINE, LOADING = "experts", "dense weights", "engine's processes", "room to load"
CUDA_CONTEXT, CUDA_CONTEXT_BYTES = "CUDA context", 512 << 20
REQUESTS = 16  # at once. An engine's own default is meant for experts on GPUs, and costs VRAM.
_FEWER_REQUESTS = (8, 4, 2, 1)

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
    dense: str | None = None  # the type that the engine quantizes 16-bit dense weights to while loading
    kv_cache: str | None = None  # its type, if that is not the model's
    chunk: int | None = None  # by default, the plan chooses this and the next
    requests: int | None = None

    @functools.cached_property
    def weights(self) -> Weights:
        """As the engine will hold them."""
        return self.model.weights.with_dense_in_fp8(self.model.architecture) if self.dense else self.model.weights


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


def make_plan(request: Request, checks_request: bool = True) -> Plan:
    """The fastest arrangement that fits, or else the one that needs the least."""
    if not request.model.weights.banks:
        raise ValueError("it has no routed experts")
    if checks_request:
        _check(request)
        _check_engine(request)
    banks = [_as_served(bank, request) for bank in request.model.weights.banks]
    if not request.vram:
        return _on_the_cpu(request, banks)
    plan = _fastest_with_a_gpu(request, banks)
    if plan.vram.short and plan.work.state_bytes and not request.requests:  # each request has Mamba states of its own
        fewer = (_fastest_with_a_gpu(dataclasses.replace(request, requests=count), banks) for count in _FEWER_REQUESTS)
        return next((each for each in fewer if not each.vram.short), plan)
    return plan


def _fastest_with_a_gpu(request: Request, banks: list[Bank]) -> Plan:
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


def _check_engine(request: Request) -> None:
    config = request.model.architecture.config
    quantization = config.quantization_config
    if not request.vram:
        if request.dense or request.kv_cache:
            raise ValueError("--dense and --kv-cache are for an engine on a GPU. Give --vram, or drop them.")
        return
    if request.dense and request.engine == "sglang" and quantization.get("quant_method") != "compressed-tensors":
        raise ValueError(
            "SGLang can quantize the dense weights alone only in a compressed-tensors checkpoint. "
            "Drop --dense, or use --engine vllm."
        )
    if problem := refused_on_cuda(request.engine, config.model_type, quantization):
        raise ValueError(problem)


def _as_served(bank: Bank, request: Request) -> Bank:
    if request.quantize and bank.format in SOURCE_FORMATS:
        bits = int(request.quantize.removeprefix("int")) + 16 / GROUP
        return dataclasses.replace(bank, format=request.quantize, held=int(bank.held * bits / 16))
    return bank


def _chunks(request: Request) -> list[int]:
    """Sizes of a prefill chunk, from one at which streaming pays well down to the least."""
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
    )


def _engine_needs(request: Request, work: Workload) -> Needs:
    if request.engine == "vllm":
        return engine_needs.vllm_needs(work, engine_needs.vllm_cache_bytes(work))
    return engine_needs.sglang_needs(
        work, engine_needs.sglang_cache_bytes(work, states=engine_needs.sglang_states(work))
    )


def _host_needs(request: Request, banks: list[Bank], allocated_later: int = 0) -> Needs:
    """Loading takes up to two layers more, and is over when the KV cache is allocated."""
    front_end, rank = _PROCESS_BYTES[request.engine]
    loading = 2 * max(max(bank.stored, bank.held) for bank in banks)
    if request.dense and request.engine == "sglang":  # they wait in RAM until all have been read
        loading += 2 * (sum(request.model.weights.dense.values()) - sum(request.weights.dense.values()))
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
        DENSE: request.weights.dense_on_a_rank(ranks),
        CUDA_CONTEXT: CUDA_CONTEXT_BYTES,
        BUFFERS: buffers.device_bytes(work, split, max(sizes)),
        PAGE_TABLES: 0 if placement == "gpu" else pinning.page_table_bytes(sum(bank.held for bank in banks) // ranks),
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
