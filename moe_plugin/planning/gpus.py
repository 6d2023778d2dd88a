"""Fills each GPU of a plan. They may differ in size, and in a pipeline each has layers of its own."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Literal

from moe_plugin.backends import registry
from moe_plugin.engines.workload import (
    BUFFERS,
    CONTEXT,
    CONTEXT_BYTES,
    PAGE_TABLES,
    Workload,
    with_margin,
)
from moe_plugin.model.sizes import DENSE, ENCODERS, EXPERTS, TABLES, ExpertBytes
from moe_plugin.planning import pipeline
from moe_plugin.planning.request import Request
from moe_plugin.util.budget import Budget, Needs, spread

ROTARY = "rotary tables"
_ROUNDS = 3  # of refining a pipeline's partition

Placement = Literal["cpu", "gpu", "hybrid"]


@dataclass(frozen=True)
class Card:
    """What one GPU holds."""

    layers: range
    gpu_experts: list[int]  # how many it holds of each of those layers that has experts
    vram: Budget
    absent_bytes: int  # of this rank's experts that are not on the GPU
    # The bytes of experts that one token reads if routes are even: those on the GPU, and the others.
    held_bytes_for_a_token: float
    absent_bytes_for_a_token: float


@dataclass(frozen=True)
class Gpus:
    """A request's GPUs under one placement. `cards` works out what each of them holds."""

    request: Request
    routed: list[ExpertBytes]  # as they are served
    work: Workload
    placement: Placement
    buffer_bytes: int  # of the plugin's buffers on each GPU

    def cards(self) -> list[Card]:
        stages = self._partition()
        return [
            self._card(vram, layers, needs)
            for stage, (layers, needs) in enumerate(zip(stages, self._needs(stages), strict=True))
            for vram in self.request.gpus_of(stage)
        ]

    def _partition(self) -> list[range]:
        """Return the layers of each stage of the pipeline.

        A first split shows the room that each stage has for layers. Not all needs add up by layer, so it repeats.
        """
        count = len(self.work.model.layers)
        bounds = [count * stage // self.request.stages for stage in range(self.request.stages + 1)]
        stages = list(itertools.starmap(range, itertools.pairwise(bounds)))
        if len(stages) == 1:
            return stages
        outside = self.request.weights.dense_on_a_rank(self.request.ranks, range(0))  # weights that are in no layer
        sizes = [self._growing_bytes(range(index, index + 1)) - outside for index in range(count)]
        for _ in range(_ROUNDS):
            rooms = [
                min(self.request.gpus_of(stage)) - sum(needs.values()) + self._bytes_besides_experts(layers) - outside
                for stage, (layers, needs) in enumerate(zip(stages, self._needs(stages), strict=True))
            ]
            stages = pipeline.partition(sizes, rooms)
        return stages

    def _growing_bytes(self, layers: range) -> int:
        """Return the bytes that these layers must have on a GPU. Experts count only if all are to be there."""
        size = self._bytes_besides_experts(layers)
        if self.placement == "gpu":
            size += sum(layer.packed_bytes for layer in self._routed(layers)) // self.request.ranks
        return size

    def _bytes_besides_experts(self, layers: range) -> int:
        """Return the bytes of the dense weights, cache and page tables of a stage with these layers."""
        work = dataclasses.replace(self.work, partition=[layers])
        cache = work.cache_bytes(work.context, work.context) + work.requests * work.state_bytes
        return self.request.weights.dense_on_a_rank(work.ranks, layers) + cache + self._page_table_bytes(layers)

    def _places(self, layers: range) -> list[int]:
        """Return where in `routed` the experts of these layers are."""
        if self.request.stages == 1:  # with a draft's, which no pipeline has
            return list(range(len(self.routed)))
        return [place for place, index in enumerate(self.request.model.weights.moe_layers) if index in layers]

    def _routed(self, layers: range) -> list[ExpertBytes]:
        return [self.routed[place] for place in self._places(layers)]

    def _page_table_bytes(self, layers: range) -> int:
        """Return the VRAM for page tables of the RAM that these layers pin."""
        request = self.request
        whole = sum(layer.packed_bytes for layer in self.routed)
        in_ram = 0 if self.placement == "gpu" else sum(layer.packed_bytes for layer in self._routed(layers))
        if request.store:
            in_ram = in_ram * min(request.ram, whole) // whole
        tables = (request.tables_in_ram + request.embedding_in_ram) * len(layers) // len(self.work.model.layers)
        return registry.engine_gpu_class().page_table_bytes((in_ram + tables) // request.ranks)

    def _weights(self, layers: range) -> Needs:
        request = self.request
        return {
            DENSE: request.weights.dense_on_a_rank(request.ranks, layers if request.stages > 1 else None),
            ENCODERS: request.encoder_bytes,
            TABLES: (request.weights.tables - request.tables_in_ram) // request.ranks,
            ROTARY: self.work.model.rotary_elements * request.engine.rotary_item_bytes,
        }

    def _needs(self, stages: list[range]) -> list[Needs]:
        """Return each stage's needs, all but the experts.

        The cache holds as many tokens on each, so the fullest GPU bounds it.
        """
        request = self.request
        weights = list(map(self._weights, stages))
        room = min(min(request.gpus_of(stage)) - sum(sizes.values()) for stage, sizes in enumerate(weights))
        works = dataclasses.replace(self.work, partition=stages).of_each_stage
        return [
            {
                **sizes,
                CONTEXT: CONTEXT_BYTES,
                BUFFERS: self.buffer_bytes,
                PAGE_TABLES: self._page_table_bytes(layers),
                **with_margin(request.engine.planned_needs(work, room)),
            }
            for layers, sizes, work in zip(stages, weights, works, strict=True)
        ]

    def _card(self, vram: int, layers: range, others: Needs) -> Card:
        """Return a GPU of that size, with the experts that the placement puts there beside its other needs."""
        places = self._places(layers)
        routed = self._routed(layers)
        shapes = [self.request.shapes[place] for place in places]
        sizes = list(map(self.request.expert_bytes_on_a_rank, routed, shapes))
        counts = [0 if self.placement == "cpu" else shape.count for shape in shapes]
        if self.placement == "hybrid" and routed:
            counts = spread(Budget(vram, others).left, sizes, counts)
        absent = 0
        absent_for_a_token = 0.0
        held_for_a_token = 0.0
        for place, layer, shape, size, count in zip(places, routed, shapes, sizes, counts, strict=True):
            lacking = layer.packed_bytes * (shape.count - count) // shape.count
            absent += lacking
            if place < len(self.request.model.weights.routed):  # and so no draft's
                absent_for_a_token += shape.share_of_a_token * lacking
                held_for_a_token += shape.share_of_a_token * count * size
        expert_bytes = sum(count * size for count, size in zip(counts, sizes, strict=True))
        budget = Budget(vram, {EXPERTS: expert_bytes, **others})
        ranks = self.request.ranks
        return Card(layers, counts, budget, absent // ranks, held_for_a_token, absent_for_a_token / ranks)
