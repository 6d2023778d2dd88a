"""Estimates how fast one request decodes, from the bytes that a token reads, and how fast its prompt is read."""

from dataclasses import dataclass

from moe_plugin.planning.gpus import Card
from moe_plugin.planning.plan import Plan

ASSUMED_GPU_GB_PER_S = 600.0
ASSUMED_LINK_GB_PER_S = 25.0  # PCIe 4.0 x16
ASSUMED_GPU_TOP_PER_S = 100.0
# Sizes are chosen with these, and not with measured rates, so that a machine always gets the same command.
ASSUMED_CPU_GB_PER_S = 60.0
_ASSUMED_DISK_GB_PER_S = 3.0
ASSUMED_ACCEPTANCE = 0.8  # of a draft token, if those before it were accepted
_WIDENING = 0.86  # neighbours share experts, so a step of n tokens reads those of n to this power: 1.8, 2.6, 3.3
# An agent's mean turn: the prompt's tokens that are not in the prefix cache, and those that are generated.
_TURN_PROMPT_TOKENS = 4096
_TURN_NEW_TOKENS = 1024


@dataclass(frozen=True)
class Estimate:
    """The speed of decode for one request, and the rates that it rests on."""

    tokens_per_s: float
    measured_cpu_gb_per_s: float
    assumed_gpu_gb_per_s: float | None
    measured_disk_gb_per_s: float | None = None


def estimate(plan: Plan, cpu_gb_per_s: float, disk_gb_per_s: float | None = None, adapts: bool = False) -> Estimate:
    """Return an estimate of decode speed, from the time to read one token's weights.

    A draft's wider steps and accepted tokens count. Attention and the engine's own work count as nothing.
    Routes are taken to be even, unless `adapts` says that the GPU holds the busiest experts.
    """
    request = plan.request
    dense_gb_per_s = ASSUMED_GPU_GB_PER_S if plan.cards else cpu_gb_per_s / request.ranks
    dense_time = request.weights.read_for_a_token(request.ranks) / dense_gb_per_s
    experts_time = _experts_time(plan, cpu_gb_per_s, disk_gb_per_s, adapts)
    guesses = plan.work.draft_tokens
    step_time = dense_time + experts_time * (1 + guesses) ** _WIDENING
    if guesses:
        head = (request.weights.head_bytes or request.weights.embedding_bytes) // request.ranks
        layers = len(request.model.weights.routed)
        of_a_layer = sum(layer.packed_bytes for layer in plan.routed[layers:][:1])
        share = of_a_layer / sum(layer.packed_bytes for layer in plan.routed[:layers])
        step_time += guesses * ((plan.work.draft_bytes + head) / dense_gb_per_s + share * experts_time)
    tokens = sum(ASSUMED_ACCEPTANCE**accepted for accepted in range(guesses + 1))
    gpu_gb_per_s = ASSUMED_GPU_GB_PER_S if plan.cards else None
    return Estimate(1e9 * tokens / step_time, cpu_gb_per_s, gpu_gb_per_s, disk_gb_per_s)


def _experts_time(plan: Plan, cpu_gb_per_s: float, disk_gb_per_s: float | None, adapts: bool) -> float:
    """Return the nanoseconds that it takes to read one token's experts, without a draft's."""
    request = plan.request
    routed = plan.routed[: len(request.model.weights.routed)]
    experts = sum(
        layer.packed_bytes * shape.share_of_a_token for layer, shape in zip(routed, request.shapes, strict=False)
    )
    share = experts / sum(layer.packed_bytes for layer in routed)
    disk_time = share * plan.bytes_only_on_disk / disk_gb_per_s if disk_gb_per_s else 0
    if not plan.cards:
        return experts / cpu_gb_per_s + disk_time

    def of_a_card(card: Card) -> float:
        whole = card.absent_bytes_for_a_token + card.held_bytes_for_a_token
        if adapts and whole:  # a layer's few misses leave one side waiting for the other, so their times add up
            missed = whole * _missed_routes(card.absent_bytes_for_a_token / whole)
            cpu_time = request.ranks * missed / cpu_gb_per_s + disk_time / request.stages
            return cpu_time + (whole - missed) / ASSUMED_GPU_GB_PER_S
        cpu_time = request.ranks * card.absent_bytes_for_a_token / cpu_gb_per_s + disk_time / request.stages
        return max(cpu_time, card.held_bytes_for_a_token / ASSUMED_GPU_GB_PER_S)

    # Ranks wait for the slowest, and stages take turns.
    return sum(max(map(of_a_card, stage)) for stage in plan.stages)


def _missed_routes(absent: float) -> float:
    """Return the share of routes that the CPU gets, if the GPU lacks that share of the experts and has the busiest.

    It follows replays of three models' routes: a half with a tenth of the experts held, and a fifth with a quarter.
    """
    return 0.9 * absent**7 + 0.1 * absent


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
    ranks = plan.request.ranks
    tokens = plan.work.batch_tokens
    gpu = ASSUMED_GPU_TOP_PER_S * 1e12
    routed_weights = sum(shape.top_k * shape.weights for shape in plan.request.shapes)
    dense_weights = plan.request.model.weights.read_for_a_token(ranks) / 2  # as if each had 16 bits
    absent = sum(max(card.absent_bytes for card in stage) for stage in plan.stages)
    on_disk = plan.bytes_only_on_disk / disk_gb_per_s if disk_gb_per_s else 0
    experts_time = max(absent / ASSUMED_LINK_GB_PER_S / 1e9, on_disk / 1e9, 2 * tokens * routed_weights / ranks / gpu)
    seconds = experts_time + 2 * tokens * dense_weights / gpu
    return PrefillEstimate(tokens / seconds, ASSUMED_LINK_GB_PER_S, ASSUMED_GPU_TOP_PER_S)


def decode_tokens_per_s(plan: Plan) -> float:
    """Return the speed of decode at the assumed rates, with what adapting gains."""
    return estimate(plan, ASSUMED_CPU_GB_PER_S, _ASSUMED_DISK_GB_PER_S, plan.adapts).tokens_per_s


def turn_seconds(plan: Plan) -> float:
    """Return the time of an agent's turn at the assumed rates. With no GPU, only its decode counts."""
    seconds = _TURN_NEW_TOKENS / decode_tokens_per_s(plan)
    prefill = estimate_prefill(plan, _ASSUMED_DISK_GB_PER_S)
    return seconds + (_TURN_PROMPT_TOKENS / prefill.tokens_per_s if prefill else 0)
