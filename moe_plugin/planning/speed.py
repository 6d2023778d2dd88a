"""Estimates how fast one request decodes, from the bytes that a token reads, and how fast its prompt is read."""

from dataclasses import dataclass

from moe_plugin.planning.gpus import Card
from moe_plugin.planning.plan import Plan

ASSUMED_GPU_GB_PER_S = 600.0
ASSUMED_LINK_GB_PER_S = 25.0  # PCIe 4.0 x16
ASSUMED_GPU_TOP_PER_S = 100.0


@dataclass(frozen=True)
class Estimate:
    """The speed of decode for one request, and the rates that it rests on."""

    tokens_per_s: float
    measured_cpu_gb_per_s: float
    assumed_gpu_gb_per_s: float | None
    measured_disk_gb_per_s: float | None = None


def estimate(plan: Plan, cpu_gb_per_s: float, disk_gb_per_s: float | None = None) -> Estimate:
    """Return an estimate of decode speed, from the time to read one token's weights.

    Routes are taken to be even. Attention and the engine's own work count as nothing.
    """
    model = plan.request.model
    ranks = plan.request.ranks
    dense = plan.request.weights.read_for_a_token(model.architecture, ranks)
    gpu = ASSUMED_GPU_GB_PER_S
    layers = zip(plan.routed, plan.request.shapes, strict=True)
    experts = sum(layer.packed_bytes * shape.share_of_a_token for layer, shape in layers)
    share = experts / sum(layer.packed_bytes for layer in plan.routed)
    disk_time = share * plan.bytes_only_on_disk / disk_gb_per_s if disk_gb_per_s else 0
    if not plan.cards:
        read = experts + ranks * dense
        return Estimate(1e9 / (read / cpu_gb_per_s + disk_time), cpu_gb_per_s, None, disk_gb_per_s)

    def experts_time(card: Card) -> float:
        cpu_time = ranks * card.absent_bytes_for_a_token / cpu_gb_per_s + disk_time / plan.request.stages
        return max(cpu_time, card.held_bytes_for_a_token / gpu)

    # Ranks wait for the slowest, and stages take turns.
    seconds = dense / gpu + sum(max(map(experts_time, stage)) for stage in plan.stages)
    return Estimate(1e9 / seconds, cpu_gb_per_s, gpu, disk_gb_per_s)


@dataclass(frozen=True)
class PrefillEstimate:
    """The speed of prefill, and the rates that it rests on."""

    tokens_per_s: float
    assumed_link_gb_per_s: float
    assumed_gpu_top_per_s: float


def estimate_prefill(plan: Plan, disk_gb_per_s: float | None = None) -> PrefillEstimate | None:
    """Return an estimate of prefill speed in whole chunks, or None with no GPU.

    The experts that the GPU lacks cross the link while it computes, with no help from the CPU.
    """
    if not plan.cards:
        return None
    model = plan.request.model.architecture
    ranks = plan.request.ranks
    tokens = plan.work.batch_tokens
    gpu = ASSUMED_GPU_TOP_PER_S * 1e12
    routed_weights = sum(shape.top_k * shape.weights for shape in plan.request.shapes)
    dense_weights = plan.request.weights.read_for_a_token(model, ranks) / 2  # as if each had 16 bits
    absent = sum(max(card.absent_bytes for card in stage) for stage in plan.stages)
    on_disk = plan.bytes_only_on_disk / disk_gb_per_s if disk_gb_per_s else 0
    experts_time = max(absent / ASSUMED_LINK_GB_PER_S / 1e9, on_disk / 1e9, 2 * tokens * routed_weights / ranks / gpu)
    seconds = experts_time + 2 * tokens * dense_weights / gpu
    return PrefillEstimate(tokens / seconds, ASSUMED_LINK_GB_PER_S, ASSUMED_GPU_TOP_PER_S)
