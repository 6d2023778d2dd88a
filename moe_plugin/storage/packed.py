"""Packed experts in RAM. They know nothing of threads, tiers or devices, and any number of layers may run them."""

from collections.abc import Iterable, Mapping

from moe_plugin.storage.layout import ExpertLayout
from moe_plugin.storage.pages import Pages


class PackedExperts:
    """Some of a layer's experts, each in a slot, which starts as zeros.

    `nodes` gives each NUMA node's share of every expert. A node's slices of all slots lie together in one bank, since
    a huge page can be on only one node.
    """

    def __init__(self, layout: ExpertLayout, experts: Iterable[int], nodes: Mapping[int | None, int]) -> None:
        self.layout, self.experts = layout, tuple(experts)  # the id in each slot
        self.slices = layout.slices(list(nodes.values()))
        self.expert_bytes = sum(each.expert_bytes for each in self.slices)
        self.banks = [
            Pages(len(self.experts) * each.expert_bytes, node) for each, node in zip(self.slices, nodes, strict=True)
        ]

    @property
    def nbytes(self) -> int:
        return len(self.experts) * self.expert_bytes

    def slots_of(self, experts: Iterable[int]) -> list[int]:
        """An expert that is not here has the slot -1."""
        slot_of = {expert: slot for slot, expert in enumerate(self.experts)}
        return [slot_of.get(expert, -1) for expert in experts]
