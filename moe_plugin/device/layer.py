"""A layer with some or all of its experts on a GPU, and the rest on the CPU."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from ctypes import Array, c_int32
from dataclasses import dataclass

import numpy as np
import torch

from moe_plugin.cpu.layer import CpuLayer
from moe_plugin.device.interface import Prepared, Split
from moe_plugin.layer_definition import LayerDefinition


@dataclass(frozen=True)
class Tally:
    """Routes since the layer was built. The CPU's share counts its own."""

    by_expert: np.ndarray  # wherever they ran
    resident: int
    inactive: int
    streamed: int = 0


@dataclass(frozen=True)
class Upload:
    """What a back end starts from. The maps take an expert's id to its slot on that side, or to -1."""

    source: CpuLayer | None  # has the GPU's experts, and may be freed afterwards
    source_slots: Array[c_int32]  # of each, in the order of the GPU's slots
    device_slots: Array[c_int32]
    host_slots: Array[c_int32]


class DeviceLayer(ABC):
    """A swap is `stage`, then `is_staged` until that is true, then `admit`. No output changes before `admit`."""

    staging_bytes = 0  # of the buffer that it shares with the layers of its shape

    def __init__(self, definition: LayerDefinition, prepared: Prepared, device_experts: Sequence[int]) -> None:
        self.target = target = prepared.target
        self.adapts = prepared.split is Split.ADAPTING
        self.experts, self.device_experts = definition.experts, list(device_experts)  # by slot
        others = sorted(set(range(self.experts)) - set(device_experts))
        on_host = range(self.experts) if self.adapts else others
        self.host = target.pack(definition, on_host) if on_host else None
        uploaded = on_host if self.adapts else device_experts
        source = self.host if self.adapts else target.pack(definition, uploaded) if uploaded else None
        self.expert_bytes = source.nbytes // len(uploaded) if source else 0
        self.device_bytes = len(device_experts) * self.expert_bytes
        self.host_bytes = self.host.nbytes if self.host else 0
        self.runs_on = f"{target.gpu.label}{f'+{target.tier.name}' if self.host else ''}/{target.precision}"
        self._upload(
            Upload(
                source,
                _slots(uploaded, device_experts),
                _slots(device_experts, range(self.experts)),
                _slots([-1 if expert in device_experts else expert for expert in on_host], range(self.experts)),
            )
        )

    @property
    def nbytes(self) -> int:
        return self.device_bytes + self.host_bytes

    def admit(self, expert: int, offset: int, evicted: int) -> None:
        """The staged expert takes the slot of another, after every call made so far and before any later one."""
        slot = self.device_experts.index(evicted)
        self._admit(expert, offset, evicted, slot)
        self.device_experts[slot] = expert

    @abstractmethod
    def _upload(self, upload: Upload) -> None:
        """Called once, by the constructor."""

    @abstractmethod
    def __call__(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def tally(self) -> Tally:
        """Any thread may ask, at any time. It waits for nothing, so it may lack calls that are under way."""

    @abstractmethod
    def stage(self, expert: int, offset: int) -> None:
        """Starts to copy an expert from the CPU to this byte of the staging buffer, after any earlier `admit`."""

    @abstractmethod
    def is_staged(self) -> bool:
        """Whether every copy has ended. It does not wait, and raises PluginError if one has failed."""

    @abstractmethod
    def _admit(self, expert: int, offset: int, evicted: int, slot: int) -> None:
        """The evicted expert's host slot becomes its id, and that of the other -1."""


def _slots(held: Sequence[int], wanted: Sequence[int]) -> Array[c_int32]:
    slot_of = {expert: slot for slot, expert in enumerate(held)}
    return (c_int32 * len(wanted))(*(slot_of.get(expert, -1) for expert in wanted))
