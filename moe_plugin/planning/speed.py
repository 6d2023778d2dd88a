"""Estimates how fast one request decodes: each token has to read its experts and the dense weights."""

from dataclasses import dataclass

from moe_plugin.checkpoint.sizes import EXPERTS
from moe_plugin.planning.plan import Plan

ASSUMED_GPU_GB_PER_S = 600.0


@dataclass(frozen=True)
class Estimate:
    tokens_per_s: float
    measured_cpu_gb_per_s: float
    assumed_gpu_gb_per_s: float | None
    measured_disk_gb_per_s: float | None = None


def estimate(plan: Plan, cpu_gb_per_s: float, disk_gb_per_s: float | None = None) -> Estimate:
    """Routes are taken to be even. Attention and the engine's own work count as nothing."""
    model, ranks = plan.request.model, plan.request.ranks
    config, dense = model.architecture.config, plan.request.weights.read_for_a_token(model.architecture, ranks)
    share, on_a_gpu = config.top_k / config.experts, plan.vram.needs.get(EXPERTS, 0)
    on_cpu = share * max(sum(layer.held for layer in plan.routed) - ranks * on_a_gpu, 0)
    cpu_time = on_cpu / cpu_gb_per_s + (share * plan.bytes_only_on_disk / disk_gb_per_s if disk_gb_per_s else 0)
    if not plan.request.vram:
        return Estimate(1e9 / (cpu_time + ranks * dense / cpu_gb_per_s), cpu_gb_per_s, None, disk_gb_per_s)
    gpu = ASSUMED_GPU_GB_PER_S
    return Estimate(1e9 / (dense / gpu + max(cpu_time, share * on_a_gpu / gpu)), cpu_gb_per_s, gpu, disk_gb_per_s)
