"""The interface of a back end.

A layer is made in three steps, so that a server can take the first two for all of its layers before it reads a weight:

1. A LayerConfig describes the layer.
2. `Backend.prepare` gets the device ready for it, and returns a LayerBuilder.
3. That builder is handed the packed experts, and returns the Layer.
"""

import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from moe_plugin.backends.usage import Usage
from moe_plugin.core.activation import Activation
from moe_plugin.core.formats import Codec, Format
from moe_plugin.core.routes import NO_FILTER, RouteFilter
from moe_plugin.core.weight import Encoding
from moe_plugin.host.cores import Cores, process_cores
from moe_plugin.host.tiers import Tier
from moe_plugin.jit.cache import Library
from moe_plugin.storage.layout import ExpertLayout
from moe_plugin.storage.packed import PackedExperts
from moe_plugin.util.findings import Finding


@dataclass(frozen=True)
class Options:
    """How layers are to run. Where a setting of the GPU's is None, its environment variable decides."""

    precision: str = "fast"
    isa: str | None = None
    threads: int | None = None
    threads_are_default: bool = False  # a back end has set them, and not the user
    idle_while_decoding: int = 0  # of those threads
    cores: Cores = field(default_factory=process_cores)
    dtype: torch.dtype | None = None  # of the inputs, if that is known; otherwise the check at start tries each
    ranks_on_host: int = 1
    batch_tokens: int = 8192  # a larger batch still runs, in several parts
    hand_off: str | None = None
    pin: str | None = None
    prefill_kernel: str | None = None
    poison: bool = False  # fill scratch and output with NaN before every call; slow, and meant for checks
    may_sleep: bool = False  # so a GPU's memory must be of a kind that can be given back

    @property
    def thread_count(self) -> int:
        return self.threads or self.cores.threads


@dataclass(frozen=True)
class LayerConfig:
    """All of a layer but its weights and its device. Every back end needs the CPU's tier, which packs the experts."""

    layout: ExpertLayout
    experts: int
    activation: Activation
    weight_on_input: bool
    tier: Tier
    options: Options

    @property
    def encodings(self) -> tuple[Encoding | None, ...]:
        return tuple(matrix.encoding if matrix else None for matrix in self.layout.projections)

    @property
    def codecs(self) -> list[Codec | None]:
        return [encoding.codec if encoding else None for encoding in self.encodings]

    @property
    def width(self) -> int:
        return self.layout.up.columns

    @property
    def expert_bytes(self) -> int:
        return self.allocate([]).expert_bytes

    def allocate(self, experts: Iterable[int]) -> PackedExperts:
        """Return empty slots for these experts."""
        return PackedExperts(self.layout, experts, self.options.cores.by_node)


class Split(enum.Enum):
    """Which of a layer's experts the CPU holds."""

    NONE = enum.auto()
    FIXED = enum.auto()  # those that no GPU does
    ADAPTING = enum.auto()  # all, so that any can leave the GPU at no cost
    HAND_OFF_ONLY = enum.auto()  # all, and the GPU multiplies nothing, so it needs no kernel of their format


class Layer(ABC):
    """Runs one layer's experts. `device_experts` are the ids in a GPU's slots, and `on_host` is what stays in RAM."""

    always_poisons: ClassVar[bool] = False
    failed_check: str | None = None  # why it runs in a slower mode than it was asked to, if it does
    break_even_routes = math.inf  # to an expert of the CPU's, above which a prefill streams it to the GPU

    def __init__(
        self, builder: "LayerBuilder", on_host: PackedExperts, device_experts: Sequence[int], is_stored: bool
    ) -> None:
        self.backend = builder.backend
        self.config = builder.config
        self.adapts = builder.split is Split.ADAPTING
        self.on_host = on_host
        self.device_experts = list(device_experts)
        self.experts = self.config.experts
        self.expert_bytes = on_host.expert_bytes
        self.host_bytes = on_host.nbytes
        self.device_bytes = len(device_experts) * self.expert_bytes
        self.nbytes = self.host_bytes + self.device_bytes
        self.bytes_in_store = self.experts * self.expert_bytes if is_stored else 0
        self._device = self.backend.device
        formats = dict.fromkeys(encoding.format.name for encoding in self.config.encodings if encoding)
        units = filter(None, (self.backend.label, self.config.tier.name if on_host.experts else ""))
        self.kernel = f"{'+'.join(formats)}/{'+'.join(units)}/{self.config.options.precision}"

    def __call__(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, route_filter: RouteFilter = NO_FILTER
    ) -> torch.Tensor:
        """Return the weighted sum of each token's experts. The filter's tensors are on the device of `ids`."""
        device = self._device
        if x.device == ids.device == weights.device == device:
            return self._forward(x, ids, weights, route_filter)
        ids = route_filter.apply(ids)
        return self._forward(x.to(device), ids.to(device), weights.to(device), NO_FILTER).to(x.device)

    def _computation(self, api: Any) -> Any:
        """Return a runtime's structure that says what the layer does with its experts."""
        config = self.config
        activation = config.activation
        return api.Computation(
            activation=api.Activation(api.activations[activation.name], tuple(activation.parameters.values())),
            precise=config.options.precision == "precise",
            weight_on_input=config.weight_on_input,
            poison=config.options.poison or self.always_poisons,
        )

    @abstractmethod
    def _forward(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, route_filter: RouteFilter
    ) -> torch.Tensor: ...

    @abstractmethod
    def usage(self) -> Usage:
        """Return what it has done since it was built. Any thread may ask, and waits for no call that is under way."""


@dataclass(frozen=True)
class LayerBuilder(ABC):
    """A device that is ready for layers of one config: its kernels are checked, and its buffers allocated."""

    backend: "Backend"
    config: LayerConfig
    split: Split

    @abstractmethod
    def build(self, on_host: PackedExperts, to_upload: PackedExperts, device_experts: Sequence[int]) -> Layer:
        """Return a layer that keeps `on_host`, and copies its `device_experts` from `to_upload`. Both may be one."""

    def describe_measurements(self) -> str | None:
        """Return what preparing the device has measured, for the log."""
        return None


class Backend(ABC):
    """One device, with the workspaces and the measurements that its layers share. The defaults suit a CPU."""

    title: ClassVar[str]
    is_gpu: ClassVar[bool] = True
    recodes: ClassVar[bool] = True  # it has kernels for the recoded grid formats
    build_option: ClassVar[str | None] = None  # of `moe-plugin build`, which names what to compile for

    name: str  # for people
    argument: str  # that opens it, such as "vulkan:0"
    label = ""  # its part of a kernel's name
    device = torch.device("cpu")  # of the tensors that its layers take and give

    @staticmethod
    @abstractmethod
    def open(index: int | None = None) -> "Backend":
        """Return the one object of that device, or raise PluginError with the remedy if there is no such device."""

    @staticmethod
    @abstractmethod
    def libraries_for(targets: Sequence[str], codecs: Sequence[Codec]) -> Sequence[Library]:
        """Return the libraries for these codecs on the targets, or on the usual ones. This machine may lack them."""

    @staticmethod
    def runs(format: Format) -> bool:
        """Return whether it has kernels for a format."""
        return True

    @staticmethod
    def examine() -> Iterator[Finding]:
        """Yield its findings for `moe-plugin doctor`."""
        yield from ()

    @abstractmethod
    def libraries(self, codecs: Iterable[Codec]) -> Sequence[Library]:
        """Return the libraries that this device needs for these codecs."""

    @abstractmethod
    def prepare(self, config: LayerConfig, split: Split) -> LayerBuilder: ...

    @abstractmethod
    def free_bytes(self) -> int: ...

    def options_on_host(self, options: Options) -> Options:
        """Return the options for the CPU's share of its layers."""
        return options

    def before_step(self) -> None:  # noqa: B027
        """Get ready for a step of an engine, in which no Python may run if it replays a graph."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all that the device has been given."""

    def copier(self, size: int) -> Callable[[], object]:
        """Return a function that copies that many bytes within a GPU's memory, for the benchmark."""
        raise NotImplementedError
