"""Estimates how fast one request decodes: each token has to read its experts and the dense weights."""

from dataclasses import dataclass

from moe_plugin.planning.plan import EXPERTS, Plan

ASSUMED_GPU_GB_PER_S = 600.0


@dataclass(frozen=True)
class Estimate:
    tokens_per_s: float
    measured_cpu_gb_per_s: float
    assumed_gpu_gb_per_s: float | None


def estimate(plan: Plan, cpu_gb_per_s: float) -> Estimate:
    """Routes are taken to be even. Attention and the engine's own work count as nothing."""
    model, ranks = plan.request.model, plan.request.ranks
    config, dense = model.architecture.config, plan.request.weights.read_for_a_token(model.architecture, ranks)
    share, on_a_gpu = config.top_k / config.experts, plan.vram.needs.get(EXPERTS, 0)
    on_cpu = share * max(sum(layer.held for layer in plan.routed) - ranks * on_a_gpu, 0)
    if not plan.request.vram:
        return Estimate(1e9 * cpu_gb_per_s / (on_cpu + ranks * dense), cpu_gb_per_s, None)
    gpu = ASSUMED_GPU_GB_PER_S
    return Estimate(1e9 / (dense / gpu + max(on_cpu / cpu_gb_per_s, share * on_a_gpu / gpu)), cpu_gb_per_s, gpu)
