"""Estimates how fast one request decodes: each token has to read its experts and the dense weights."""

from collections import Counter
from dataclasses import dataclass

from moe_plugin.bench import Bench, Shape
from moe_plugin.formats import FORMATS
from moe_plugin.planning.plan import EXPERTS, Plan

ASSUMED_GPU_GB_PER_S = 600.0
_TIMED_BYTES = 512 << 20  # more than most CPUs' caches
_TOP_K, _WIDTH, _INTERMEDIATE = 8, 2048, 768


@dataclass(frozen=True)
class Estimate:
    tokens_per_s: float
    measured_cpu_gb_per_s: float
    assumed_gpu_gb_per_s: float | None


def measure_cpu(plan: Plan) -> float:
    """GB/s of this machine, with the kernel of the plan's commonest format."""
    format = FORMATS[Counter(bank.format for bank in plan.banks).most_common(1)[0][0]]
    experts = max(_TIMED_BYTES // (3 * _INTERMEDIATE * format.row_bytes(_WIDTH)), _TOP_K)
    return Bench(format, Shape(experts, _TOP_K, _WIDTH, _INTERMEDIATE), "fast", None, None).decoding_gb_per_s()


def estimate(plan: Plan, cpu_gb_per_s: float) -> Estimate:
    """Routes are taken to be even. Attention and the engine's own work count as nothing."""
    model, ranks = plan.request.model, plan.request.ranks
    config, dense = model.architecture.config, plan.request.weights.read_for_a_token(model.architecture, ranks)
    share, on_a_gpu = config.top_k / config.experts, plan.vram.needs.get(EXPERTS, 0)
    on_cpu = share * max(sum(bank.held for bank in plan.banks) - ranks * on_a_gpu, 0)
    if not plan.request.vram:
        return Estimate(1e9 * cpu_gb_per_s / (on_cpu + ranks * dense), cpu_gb_per_s, None)
    gpu = ASSUMED_GPU_GB_PER_S
    return Estimate(1e9 / (dense / gpu + max(on_cpu / cpu_gb_per_s, share * on_a_gpu / gpu)), cpu_gb_per_s, gpu)
