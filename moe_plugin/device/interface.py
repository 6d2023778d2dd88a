"""What a back end provides, beside its subclass of DeviceLayer."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from moe_plugin.cpu.layer import CpuLayer, PoisonedLayer
from moe_plugin.formats import Codec, Format
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.machine.tiers import Tier
from moe_plugin.native.cache import Library

if TYPE_CHECKING:
    from moe_plugin.device.layer import DeviceLayer

STAGING_BYTES = 64 << 20  # for experts on their way to a slot, or one expert if that is more


class Split(enum.Enum):
    """Which of a layer's experts the CPU holds."""

    NONE = enum.auto()
    FIXED = enum.auto()  # those that the GPU does not
    ADAPTING = enum.auto()  # all, so that any can leave the GPU at no cost


class Device(ABC):
    name: str
    device: torch.device  # of the tensors that its layers take and give

    @property
    @abstractmethod
    def argument(self) -> str:
        """The name that opens it, such as cuda:0."""

    @property
    @abstractmethod
    def label(self) -> str:
        """Its part of a kernel's name."""

    def runs(self, format: Format) -> bool:
        return True

    @abstractmethod
    def libraries(self, codecs: Iterable[Codec]) -> Sequence[Library]:
        """All that it compiles for these."""

    @abstractmethod
    def copier(self, size: int) -> Callable[[], object]:
        """Returns what copies that many bytes within its memory, for the benchmark."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    def cost_of_host_experts(self, host_bytes: int) -> int:
        """The most of its own memory that it takes when its layers keep that many further bytes on the CPU."""
        return 0

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all that it has been given."""

    @abstractmethod
    def prepare(self, definition: LayerDefinition, target: "Target", split: Split) -> "Prepared":
        """Compiles and checks the kernels, and makes every buffer but the experts'. The definition needs no data."""


@dataclass(frozen=True)
class Target:
    """What a layer is built for. The CPU packs the GPU's experts too."""

    gpu: Device
    tier: Tier
    precision: str
    threads: int
    poison: bool = False

    def pack(self, definition: LayerDefinition, experts: Sequence[int]) -> CpuLayer:
        return (PoisonedLayer if self.poison else CpuLayer)(
            definition, self.tier, self.precision, self.threads, experts
        )


@dataclass(frozen=True)
class Prepared(ABC):
    """A GPU that is ready for layers of one shape and format."""

    target: Target
    split: Split

    @abstractmethod
    def build(self, definition: LayerDefinition, device_experts: Sequence[int]) -> "DeviceLayer": ...

    def remark(self) -> str | None:
        """What it has measured, for the log."""
        return None
