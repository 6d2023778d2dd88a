"""Packed experts in RAM. They know nothing of threads, tiers or devices, and any number of layers may run them."""

from collections.abc import Iterable, Mapping

from moe_plugin.storage.layout import ExpertLayout
from moe_plugin.storage.matrix import MatrixSlice, PackedMatrix
from moe_plugin.storage.pages import Pages


class PackedExperts:
    """Some of a layer's experts, each in a slot, which starts as zeros.

    `nodes` gives each NUMA node's share of every expert. A node's slices of all slots lie together in one bank, since
    a huge page can be on only one node.
    """

    cache: int | None = None  # the native ExpertCache, if they come from a store

    def __init__(self, layout: ExpertLayout, experts: Iterable[int], nodes: Mapping[int | None, int]) -> None:
        self.layout = layout
        self.experts = tuple(experts)  # the id in each slot
        self.slots = len(self.experts)
        self.starts: list[object] = [None] * len(nodes)  # for each slice, a cache's table of where the experts are
        self.slices = layout.slices(list(nodes.values()))
        self.expert_bytes = sum(piece.expert_bytes for piece in self.slices)
        self.banks = [
            Pages(self.slots * piece.expert_bytes, node) for piece, node in zip(self.slices, nodes, strict=True)
        ]

    @property
    def nbytes(self) -> int:
        return self.slots * self.expert_bytes

    def matrix(self, role: int) -> PackedMatrix:
        """Return the experts' gate, up or down matrices, by that index."""
        layout = self.layout.projections[role]
        assert layout
        slices = (
            MatrixSlice(bank.address, piece.expert_bytes, starts, piece.parts[role])
            for bank, piece, starts in zip(self.banks, self.slices, self.starts, strict=True)
        )
        return PackedMatrix(layout, tuple(slices), tuple(self.banks))

    def slots_of(self, experts: Iterable[int]) -> list[int]:
        """Return each expert's slot, or -1 if it is not here."""
        slot_of = {expert: slot for slot, expert in enumerate(self.experts)}
        return [slot_of.get(expert, -1) for expert in experts]

    # The rest matters only for experts that come from a store.

    def hold(self, expert: int) -> bool:
        """Keep an expert in RAM until `release`. Return False, and hold nothing, if it is not there."""
        return True

    def release(self, expert: int) -> None:
        pass

    def note_on_gpu(self, expert: int, is_on_gpu: bool) -> None:
        """Record whether the GPU has an expert too. Such experts are the first to leave RAM."""

    def filled_bytes(self) -> int:
        return self.nbytes

    def disk_usage(self) -> dict[str, int]:
        """Return the fields of Usage that are about the disk."""
        return {}
