"""Where the VRAM went."""

import math
from dataclasses import dataclass

from moe_plugin.util.log import format_bytes

EXPERTS, PLUGIN, ACTIVATIONS, IDLE = "experts", "plugin's buffers and page tables", "activations", "never used"


def uses_host_functions(layers):
    return any(getattr(layer, "uses_host_functions", False) for layer in layers)


@dataclass(frozen=True)
class Report:
    card: str
    vram: dict  # bytes by purpose, which add up to the card's
    gpu_experts: list  # for each layer of the model, and then of a draft
    kernels: list
    uses_host_functions: bool  # for the hand-off
    streams: bool  # the CPU's experts through the GPU, for long prompts
    context: int
    prefill_chunk: int
    requests: int
    events: dict
    asleep: int | None  # the plugin's bytes, if the server may sleep

    @classmethod
    def of(cls, card, server, models, asleep):
        layers = [layer for model in models for layer in model]
        experts = sum(layer.device_bytes for layer in layers)
        buffers = 0 if card.is_amd else card.emulator.device_bytes - experts
        held = {EXPERTS: experts, PLUGIN: buffers, **card.tensors + card.outside_torch}
        held[ACTIVATIONS] = card.activation_bytes
        return cls(
            card=f"{card.properties.name}, {'sm_' * (not card.is_amd)}{card.architecture}",
            vram={**held, IDLE: card.total_bytes - sum(held.values())},
            gpu_experts=[[len(layer.device_experts) for layer in model] for model in models],
            kernels=sorted({layer.kernel.partition("/")[2] for layer in layers}),
            uses_host_functions=uses_host_functions(layers),
            streams=any(math.isfinite(layer.break_even_routes) for layer in layers),
            context=server.context,
            prefill_chunk=server.prefill_chunk,
            requests=server.requests,
            events=dict(card.events),
            asleep=asleep,
        )

    def __str__(self):
        sizes = {**self.vram, "in all": sum(self.vram.values())}
        held = (
            f"{sum(counts) / len(counts):.1f} in each of {len(counts)} layers" for counts in self.gpu_experts if counts
        )
        return "\n".join(
            [
                self.card,
                *(f"  {name:34}{format_bytes(size):>12}" for name, size in sizes.items() if size),
                f"Experts on the GPU: {'; of the draft, '.join(held) or 'none'}.",
                f"Context {self.context}, prefill chunk {self.prefill_chunk}, {self.requests} requests at once.",
                ", ".join(f"{count} {name}" for name, count in self.events.items()) + ".",
                *([] if self.asleep is None else [f"Asleep, the plugin keeps {format_bytes(self.asleep)}."]),
            ]
        )
